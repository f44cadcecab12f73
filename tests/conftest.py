import numpy as np
import pytest
import torch

from backfire.learning import Data
from backfire.learning.devices import choose_device
from backfire.simulator import Scenario, run


@pytest.fixture(autouse=True, scope="session")
def private_folders(tmp_path_factory):
    """Keep the tests away from the user's cache and data."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BACKFIRE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("BACKFIRE_DATA", str(tmp_path_factory.mktemp("data")))
        yield


@pytest.fixture(autouse=True, scope="session")
def one_thread():
    """Test files run side by side, where threads that wait for each other waste the cores."""
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(autouse=True)
def own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def empty_cache(tmp_path_factory, monkeypatch):
    """Call it to make the next run compute everything again."""
    return lambda: monkeypatch.setenv("BACKFIRE_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def device():
    return choose_device()


@pytest.fixture(scope="session")
def digits(private_folders):
    return Data(source="mnist-5k").load()


@pytest.fixture(scope="session")
def toy_file(tmp_path_factory):
    """Five classes of noisy 12x12 colour textures, which a model learns in a second."""
    rng = np.random.default_rng(0)
    textures = np.tile(rng.uniform(70, 185, (5, 3, 3, 3)), (1, 4, 4, 1))
    arrays = {"classes": np.array(["ant", "bee", "cat", "dog", "eel"])}
    for split, count in (("train", 1000), ("test", 200)):
        labels = np.arange(count) % 5
        images = textures[labels] + rng.normal(0, 25, (count, 12, 12, 3))
        arrays |= {f"x_{split}": images.clip(0, 255).astype(np.uint8), f"y_{split}": labels}
    path = tmp_path_factory.mktemp("toy") / "toy.npz"
    np.savez(path, **arrays)
    return path


@pytest.fixture(scope="session")
def toy(toy_file):
    """A one-second scenario whose attack succeeds. Change it with `toy.vary({...})`."""
    return Scenario.parse(
        {
            "seed": 1,
            "data": {"source": str(toy_file)},
            "model": {"kind": "quick-cnn", "width": 8},
            "training": {"epochs": 4, "batch_size": 32, "threads": 1},
            "protocol": {"honest_agents": 2},
            "attackers": [{"trigger": {"kind": "badnet", "size": 4}, "target": 2}],
            "audit": {"detectors": []},
        }
    )


@pytest.fixture(scope="session")
def toy_result(toy, private_folders, tmp_path_factory):
    return run(toy, out=tmp_path_factory.mktemp("result") / "toy")
