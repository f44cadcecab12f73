"""What a detector is given, and what it finds."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Literal

from pydantic import NonNegativeInt
from torch import Generator, nn

from ...learning.images import Images
from ...learning.methods import Method
from ...learning.settings import Settings

Verdict = Literal["clean", "backdoor", "inconclusive"]


@dataclass(frozen=True)
class Case:
    """A model under audit, and the little that the auditor has beside it."""

    model: nn.Module
    """From images in [0, 1] to logits; frozen, in evaluation mode, and the auditor's own copy."""
    clean: Images
    """In random order, with at most the detector's `images_per_class` of each class."""
    classes: int


class Finding(Settings):
    verdict: Verdict
    suspects: tuple[int, ...] = ()
    scores: tuple[float | None, ...] = ()
    """One for each class. Higher is more suspicious."""
    p_value: float | None = None
    note: str = ""
    """Why the verdict is inconclusive, or what limits it."""


class Detector(Method):
    role = "detector"

    images_per_class: NonNegativeInt = 10
    """Clean images of each class that it may use."""

    @abstractmethod
    def __call__(self, case: Case, rng: Generator) -> Finding: ...
