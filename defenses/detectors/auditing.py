"""Running a detector on a model, and combining what several found."""

import copy
import time
from collections.abc import Iterable, Sequence

import torch
from torch import nn

from ...learning.errors import InputError
from ...learning.images import Images, rank_in_class
from ...learning.inference import device_of
from ...learning.packing import to_device
from ...learning.seeds import generator
from .base import Case, Detector, Finding, Verdict


class Audited(Finding):
    """A finding, with who made it and how long that took."""

    detector: str
    baseline: bool
    seconds: float


def check_clean_images(detector: Detector, clean: Images, classes: int) -> None:
    missing = (clean.labels.bincount(minlength=classes) == 0).nonzero()[:, 0].tolist()
    if detector.images_per_class and missing:
        raise InputError(
            f"{detector.name} needs clean images of every class; {missing[0]} has none"
        )


def examine(
    detector: Detector, models: Iterable[nn.Module], clean: Images, classes: int, seed: int
) -> Audited:
    """Audit models that are served together. A backdoor in one is a backdoor in the service."""
    started = time.perf_counter()
    check_clean_images(detector, clean, classes)
    order = torch.randperm(len(clean), generator=generator(seed, "clean images"))
    clean = clean[order[rank_in_class(clean.labels[order]) < detector.images_per_class]]
    findings = []
    for model in models:
        device = device_of(model)
        case = Case(
            copy.deepcopy(model).eval().requires_grad_(False), to_device(clean, device), classes
        )
        with torch.enable_grad():
            findings.append(detector(case, generator(seed, "audit", device=device)))
    seconds = time.perf_counter() - started
    return Audited(
        **dict(_union(findings)),
        detector=detector.name,
        baseline=detector.baseline,
        seconds=seconds,
    )


def overall(findings: Sequence[Finding]) -> tuple[Verdict, tuple[int, ...]]:
    """The gravest of the verdicts, and every suspect."""
    gravity: list[Verdict] = ["clean", "inconclusive", "backdoor"]
    verdict = max((finding.verdict for finding in findings), key=gravity.index)
    return verdict, tuple(sorted({suspect for finding in findings for suspect in finding.suspects}))


def _union(findings: Sequence[Finding]) -> Finding:
    verdict, suspects = overall(findings)
    gravest = next(finding for finding in findings if finding.verdict == verdict)
    by_class = zip(*(finding.scores for finding in findings if finding.scores), strict=True)
    scores = [max((s for s in each if s is not None), default=None) for each in by_class]
    return gravest.replace(suspects=suspects, scores=scores)
