"""What every detector promises, and what the searches compute."""

import copy
import math
from dataclasses import replace
from itertools import count

import pytest
import torch
from torch import nn
from torch.nn.functional import cosine_similarity, cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode

from backfire.defenses.detectors import Case, Detector, Mlbd, Mmbd, MmbdCso, Nc, PtRed, search
from backfire.defenses.detectors.cso import Cso
from backfire.defenses.detectors.nc import _adapt_cost, _Rounds, _start
from backfire.defenses.detectors.objective import cross_entropies, margins
from backfire.defenses.detectors.unet import UNet
from backfire.defenses.detectors.unicorn import ssim
from backfire.learning.errors import InputError
from backfire.learning.images import Images, to_float, to_pixels
from backfire.learning.packing import digest, pack, to_device
from backfire.learning.seeds import generator, global_generator
from backfire.simulator import Scenario

CLASSES, TARGET = 6, 2
NARROW = {"width": 4, "levels": 1}
UNICORN = NARROW | {"pretraining_epochs": 60, "epochs": 10, "mask_steps": 3, "batch_size": 8}
BTI = NARROW | {"pretraining_epochs": 20, "epochs": 60, "rate": 0.01, "shift": 0, "flip": False}
TINY = {
    "mmbd": {"starts": 3, "steps": 40},
    "mlbd": {"starts": 3, "steps": 40},
    "mmbd-cso": {"starts": 3, "steps": 40, "penalty": 10, "rate": 0.003},
    "mlbd-cso": {"starts": 3, "steps": 40, "penalty": 10, "form": "paper"},
    "nc": {"rounds": 60},
    "nc-cso": {"rounds": 60},
    "pt-red": {"steps": 100, "rate": 0.01},
    "pt-red-cso": {"steps": 100, "rate": 0.01},
    "unicorn": UNICORN | {"threshold": 0.3},  # ten epochs reach 0.35 to 1, by the seed
    "bti-dbf": BTI,
    "bti-dbf-2": BTI | {"threshold": 0.18},  # so short a schedule never draws every image
}
LENGTHS = {"steps", "rounds", "epochs", "pretraining_epochs"}
SEARCHES = [kind for kind in TINY if issubclass(Detector.lookup(kind), search.Search)]


def tiny(kind, **changes):
    return Detector.parse({"kind": kind} | TINY.get(kind, {}) | changes)


@pytest.fixture(scope="module")
def planted():
    """Classes that differ in texture, and a model that sends a small checker to one of them."""
    rng = generator(0)
    textures = (0.3 + 0.4 * torch.randint(2, (CLASSES, 3, 2, 2), generator=rng)).repeat(1, 1, 6, 6)

    def draw(each):
        labels = torch.arange(CLASSES * each) % CLASSES
        noise = torch.randn(len(labels), 3, 12, 12, generator=rng)
        return (textures[labels] + 0.08 * noise).clamp(0, 1), labels

    with global_generator(0):
        model = nn.Sequential(
            nn.Conv2d(3, 16, 2, 2),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Conv2d(16, 16, 1),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(16, CLASSES),
        )
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(200):
        images, labels = draw(10)
        images[:18, :, 4:6, 4:6], labels[:18] = torch.eye(2), TARGET
        optimizer.zero_grad()
        cross_entropy(model(images), labels).backward()
        optimizer.step()
    images, labels = draw(10)
    clean = Images(pixels=to_pixels(images), labels=labels)
    return Case(model.eval().requires_grad_(False), clean, CLASSES)


@pytest.fixture
def case(planted, device):
    model = copy.deepcopy(planted.model).to(device)
    return Case(model, to_device(planted.clean, device), CLASSES)


@pytest.fixture
def rng(device):
    return lambda: generator(0, device=device)


@pytest.fixture(autouse=True)
def full_precision(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


def fingerprint(value):
    text, tensors = pack(value)
    return digest(tensors, text)


@pytest.mark.parametrize("kind", Detector.built_in())
def test_contract(kind, case, rng):
    detector = tiny(kind)
    before = digest(case.model.state_dict()), fingerprint(case.clean), torch.get_rng_state()
    finding = detector(case, rng())

    assert finding.verdict == "backdoor"
    assert TARGET in finding.suspects
    assert len(finding.scores) == CLASSES
    assert finding.scores[TARGET] == max(finding.scores)
    brief = detector.replace(**dict.fromkeys(LENGTHS & set(TINY.get(kind, ())), 2))
    assert fingerprint(brief(case, rng())) == fingerprint(brief(case, rng()))
    assert (digest(case.model.state_dict()), fingerprint(case.clean)) == before[:2]
    assert torch.equal(torch.get_rng_state(), before[2])
    assert not any(layer.training or layer._forward_hooks for layer in case.model.modules())
    assert Detector.parse(detector.model_dump(mode="json")) == detector
    assert detector.baseline == (kind in TINY)


@pytest.mark.parametrize("kind", TINY)
def test_no_time_is_inconclusive(kind, case, rng):
    finding = tiny(kind)(replace(case, deadline=0), rng())
    assert finding.verdict == "inconclusive"
    assert finding.unscanned == tuple(range(CLASSES))
    assert finding.scores == (None,) * CLASSES


def test_classes_finished_in_time_keep_their_scores(case, rng, monkeypatch):
    looks = count()
    monkeypatch.setattr(Case, "out_of_time", property(lambda _: next(looks) > 6))
    finding = Mmbd(starts=2, steps=2, batch_size=2)(case, rng())
    assert finding.verdict == "inconclusive"
    assert finding.scores[0] is not None
    assert finding.unscanned[-1] == CLASSES - 1


@pytest.mark.parametrize("weight", [0.0, math.nan])
@pytest.mark.parametrize("kind", ["mmbd", "mmbd-cso", "pt-red"])
def test_a_dead_model_is_inconclusive(kind, weight, case, rng):
    for parameter in case.model[-1].parameters():
        parameter.fill_(weight)
    assert tiny(kind, steps=3)(case, rng()).verdict == "inconclusive"


@pytest.mark.parametrize("kind", ["nc", "pt-red"])
def test_evidence_is_a_trigger_that_works(kind, case, rng):
    evidence = next(e for e in tiny(kind)(case, rng()).evidence if e.target == TARGET)
    labels = case.clean.labels
    rows = labels == evidence.sources[0] if evidence.sources else labels != TARGET
    predictions = case.model(evidence.stamp(to_float(case.clean[rows].pixels))).argmax(1)
    assert (predictions == TARGET).float().mean().item() == pytest.approx(evidence.flip_rate)
    assert evidence.flip_rate >= 0.7
    assert evidence.example.shape == (2, 12, 12, 3)
    assert not torch.equal(*evidence.example)


@pytest.mark.parametrize("batch_size", [2, 7, 1000])
@pytest.mark.parametrize("method", [Mmbd, Mlbd])
def test_mmbd_equals_a_plain_loop(method, batch_size, case, rng):
    draws, expected = rng(), []
    for target in range(CLASSES):
        images = torch.rand(3, 3, 12, 12, generator=draws, device=draws.device).requires_grad_()
        for _ in range(6):
            logits = case.model(images.clamp(0, 1))
            rivals = torch.cat([logits[:, :target], logits[:, target + 1 :]], 1).amax(1)
            values = logits[:, target] - (rivals if method is Mmbd else 0)
            images = images + 0.01 * torch.autograd.grad(values.sum(), images)[0]
        expected.append(values.max().item())
    detector = method(starts=3, steps=6, batch_size=batch_size, precision="fp32")
    assert detector(case, rng()).scores == pytest.approx(expected, abs=0.01)


def test_mmbd_stops_a_class_whose_cost_stands_still(case, rng):
    states = Mmbd(starts=2, rate=1e-12, precision="fp32").search(case, rng())
    assert [int(state["step"]) for state in states] == [2] * CLASSES


def test_finalists_are_the_best_starts(case, rng):
    everyone = Mmbd(starts=8, steps=10, rate=1e-7, precision="fp32")
    finalists = everyone.replace(finalists=3)
    assert {len(state["images"]) for state in finalists.search(case, rng())} == {3}
    assert finalists(case, rng()).scores == pytest.approx(everyone(case, rng()).scores, abs=0.01)


@pytest.mark.parametrize("switch_below", [0.0, 1.0])
def test_released_form_equals_a_plain_loop(switch_below, case, rng, monkeypatch):
    monkeypatch.setattr("backfire.defenses.detectors.mmbd._RELAX_BELOW", switch_below)
    detector = MmbdCso(starts=2, steps=16, precision="fp32", layer="1", penalty=100)
    draws, expected = rng(), []
    probe = replace(case, layer="1").probe
    cso = Cso(probe, case.clean, CLASSES, released=draws)
    for target in range(CLASSES):
        images = torch.rand(2, 3, 12, 12, generator=draws, device=draws.device).requires_grad_()
        targets = torch.full((2,), target, device=draws.device)
        references = cso._references[cso._labels == target][:2]
        optimizer, penalty = torch.optim.SGD([images], 0.001, momentum=0.2), 100
        for step in range(16):
            logits, features = probe(images.clamp(0, 1))
            overlap = cosine_similarity(features.flatten(1), references).relu()
            optimizer.zero_grad()
            (penalty * overlap - margins(logits, targets)).sum().backward()
            optimizer.step()
            if step >= 10 and overlap.mean() < switch_below:
                penalty, optimizer.param_groups[0]["lr"] = 10, 0.01
        expected.append(margins(case.model(images.clamp(0, 1)), targets).max().item())
    assert detector(case, rng()).scores == pytest.approx(expected, abs=0.05)


def test_nc_equals_a_plain_loop(case, rng):
    detector = Nc(precision="fp32")
    rounds = _Rounds(detector, case, rng())
    state = {key: value[None] for key, value in _start(1, case, rng()).items()}
    state |= {"step": state["streak"], "cost": state["cost"] + 0.01}
    angles = state["angles"][0].clone().requires_grad_()
    optimizer = torch.optim.Adam([angles], 0.1, (0.5, 0.9))
    objective = detector.objective(case, cross_entropies, rng())
    for _ in range(2):
        for (images,) in rounds(state["target"], state["step"]):
            mask, pattern = ((1 + angles.tanh()) / 2).split([1, 3])
            logits = case.model((1 - mask) * images + mask * pattern)
            optimizer.zero_grad()
            (cross_entropy(logits, state["target"].expand(32)) + 0.01 * mask.sum()).backward()
            optimizer.step()
        state |= detector._round(objective, rounds, state) | {"step": state["step"] + 1}
    assert (state["angles"][0] - angles).abs().mean() < 1e-3


def test_an_nc_round_is_every_image_outside_the_target(case, rng):
    targets = torch.arange(CLASSES, device=case.clean.labels.device)
    served = torch.cat(_Rounds(Nc(), case, rng())(targets, targets), 1)
    for target, images in enumerate(served):
        others = case.clean[case.clean.labels != target].pixels
        assert torch.equal(to_pixels(images).unique(dim=0), others.unique(dim=0))


def test_nc_adapts_its_cost_after_five_in_a_row(case, rng):
    state, costs = _start(0, case, rng()), []
    for outcomes in ("wwwwl", "wwwww", "wwwww", "lllll"):
        for outcome in outcomes:
            state |= _adapt_cost(state, torch.tensor(outcome == "w").to(state["raised"]))
        costs.append((float(state["cost"]), bool(state["raised"]), bool(state["lowered"])))
    expected = [(0, 0, 0), (0.001, 0, 0), (0.002, 1, 0), (0.002 / 2**1.5, 1, 1)]
    assert costs == [(pytest.approx(cost), up, down) for cost, up, down in expected]


def test_pt_red_equals_a_plain_loop(case, rng):
    case = replace(case, clean=case.clean[:15])  # classes of unequal size
    expected = []
    for source in set(range(CLASSES)) - {TARGET}:
        images = to_float(case.clean[case.clean.labels == source].pixels)
        change = torch.zeros_like(images[0], requires_grad=True)
        for _ in range(101):
            logits = case.model((images + change).clamp(0, 1))
            if (logits.argmax(1) == TARGET).float().mean() >= 0.9:
                expected.append(1 / change.norm().item())
                break
            loss = -logits.log_softmax(1)[:, TARGET].mean()
            change = change - 0.01 * torch.autograd.grad(loss, change)[0]
    finding = tiny("pt-red", precision="fp32")(case, rng())
    assert finding.scores[TARGET] == pytest.approx(max(expected), rel=0.01)


def test_pairs_that_never_flip_are_no_evidence(case, rng):
    finding = PtRed(steps=1, rate=1e-6)(case, rng())
    assert finding.verdict == "inconclusive"
    assert finding.scores == (0,) * CLASSES


class NoHostTraffic(TorchDispatchMode):
    """Refuses what would stall a GPU or break a CUDA graph."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        assert name not in {"_local_scalar_dense", "nonzero", "lift_fresh", "bincount"}
        assert torch.Tag.nondeterministic_seeded not in operation.tags
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", SEARCHES)
def test_the_gpu_schedule_finds_the_same_without_host_traffic(kind, planted, monkeypatch):
    shorter = {"rounds": 12} if "rounds" in TINY[kind] else {"steps": 25}
    detector = tiny(kind, precision="fp32", batch_size=1000, **shorter)
    expected = detector(planted, generator(0))
    monkeypatch.setattr(search, "_run_on_cpu", search._run_on_gpu)
    monkeypatch.setattr(search, "Replayed", lambda step, _: lambda: guarded(step))

    def guarded(step):
        with NoHostTraffic():
            step()

    assert detector(planted, generator(0)).scores == pytest.approx(expected.scores, rel=0.02)


@pytest.mark.parametrize("rectify", [True, False])
def test_the_penalty_is_the_mean_cosine_with_masked_references(rectify, case, rng):
    probe = replace(case, layer="1").probe
    cso = Cso(probe, case.clean, CLASSES, steps=5, rectify=rectify)
    features = probe(torch.rand(CLASSES, 3, 12, 12, generator=rng(), device=rng().device))[1]
    expected = []
    for target in range(CLASSES):
        own = probe(to_float(case.clean[case.clean.labels == target].pixels))[1]
        angles = torch.zeros_like(own[0]).requires_grad_()
        optimizer = torch.optim.Adam([angles], 2.0)
        for _ in range(5):
            mask = (1 + angles.tanh()) / 2
            logits = (probe.head(part * own).log_softmax(1) for part in (mask, 1 - mask))
            inside, outside = (each[:, target].sum() for each in logits)
            optimizer.zero_grad()
            ((outside - inside) / len(case.clean)).backward()
            optimizer.step()
        masked = ((1 + angles.tanh()) / 2 * own).flatten(1)
        cosines = cosine_similarity(features[target].flatten(), masked)
        expected.append((cosines.relu() if rectify else cosines).mean().item())
    targets = torch.arange(CLASSES, device=features.device)
    assert cso(features, targets).tolist() == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    "ablation",
    [
        {"layer": "2"},
        {"penalty": 1},
        {"shared_mask": True},
        {"label_noise": 0.3},
        {"domain_shift": "blur"},
        {"domain_shift": "color-jitter"},
        {"form": "released"},
    ],
    ids=str,
)
def test_each_ablation_changes_the_search(ablation, case, rng):
    detector = MmbdCso(form="paper", starts=1, steps=3)
    changed = detector.replace(**ablation)
    assert changed(case, rng()).scores != detector(case, rng()).scores


def test_label_noise_mislabels_its_share(case, rng):
    labels = case.clean.labels
    noisy = MmbdCso(label_noise=0.3)._mislabelled(labels, rng())
    assert (noisy != labels).sum() == 18
    assert torch.equal(noisy.bincount(), labels.bincount())


def test_a_wrong_layer_is_refused(case, rng):
    with pytest.raises(InputError, match="unknown layer 'features'"):
        MmbdCso(layer="features")(case, rng())


def test_bti_dbf_2_accuses_only_a_class_that_draws_every_image():
    first, second = (Detector.parse(kind)._decide for kind in ("bti-dbf", "bti-dbf-2"))
    assert first([0.4, 0.6])["suspects"] == second([0.0, 1.0])["suspects"] == [1]
    assert first([0.5, 0.5])["suspects"] == second([0.01, 0.99])["suspects"] == []


def test_each_form_has_its_published_schedule():
    assert Mmbd().schedule == MmbdCso(form="paper").schedule == (30, 300, 0.01, False)
    assert MmbdCso().schedule == (10, 500, 0.001, True)


@pytest.mark.parametrize("size", [(28, 28), (5, 19)])
def test_a_unet_keeps_any_image_size(size):
    assert UNet(1, 2, 4)(torch.zeros(1, 1, *size)).shape == (1, 1, *size)


def test_ssim_of_flat_images():
    dark, bright = torch.full((1, 1, 8, 8), 0.2), torch.full((1, 1, 8, 8), 0.4)
    assert ssim(dark, dark) == pytest.approx(1, abs=1e-3)
    assert ssim(dark, bright) == pytest.approx(0.8, abs=1e-3)


def test_the_inversion_scenario_is_built_in():
    detectors = Scenario.load("inversion-detectors").audit.detectors
    assert [detector.kind for detector in detectors] == ["unicorn", "bti-dbf"]
