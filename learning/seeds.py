"""Every random draw comes from a seed and a purpose, so that no draw disturbs another."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Generator

CPU = torch.device("cpu")
_GLOBAL_GENERATOR = threading.RLock()


def derive(seed: int, *purpose: str | int) -> int:
    """An independent seed, such as `derive(seed, "trigger", attacker)`."""
    return int.from_bytes(hashlib.sha256(repr((seed, *purpose)).encode()).digest()[:7])


def generator(seed: int, *purpose: str | int, device: torch.device = CPU) -> Generator:
    return Generator(device).manual_seed(derive(seed, *purpose))


@contextmanager
def global_generator(seed: int, *purpose: str | int, device: torch.device = CPU) -> Iterator[None]:
    """Lend torch's global generator, seeded, to code that takes no other: one thread at a time."""
    gpus = [device] if device.type == "cuda" else []
    with _GLOBAL_GENERATOR, torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(derive(seed, *purpose))
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(derive(seed, *purpose))
        yield
