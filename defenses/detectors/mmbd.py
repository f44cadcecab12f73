"""Maximum-margin backdoor detection, with and without CSO."""

from collections.abc import Callable

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Generator, Tensor

from ...learning.progress import progress
from .base import Case, Detector, Finding
from .cso import Cso
from .rules import gamma_rule

Objective = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From images and their targets to each image's margin and penalty."""


def margins(logits: Tensor, targets: Tensor) -> Tensor:
    """How far each target's logit is above the best of the others."""
    rivals = logits.scatter(1, targets[:, None], -torch.inf).amax(1)
    return logits.gather(1, targets[:, None])[:, 0] - rivals


class Mmbd(Detector):
    """A backdoored class can be given an unusually large margin (Wang et al., 2024)."""

    kind = "mmbd"

    images_per_class: NonNegativeInt = 0
    starts: PositiveInt = 30
    steps: PositiveInt = 300
    rate: PositiveFloat = 0.01

    def __call__(self, case: Case, rng: Generator) -> Finding:
        objective = self._objective(case)
        classes = progress(self.name, range(case.classes))
        return gamma_rule([self._search(objective, case, target, rng) for target in classes])

    def _objective(self, case: Case) -> Objective:
        return lambda images, targets: (margins(case.model(images), targets), images.new_zeros(()))

    def _search(self, objective: Objective, case: Case, target: int, rng: Generator) -> float:
        images = torch.rand(self.starts, *case.clean.shape, generator=rng, device=rng.device)
        targets = torch.full((self.starts,), target, device=rng.device)
        previous, best = 1000.0, torch.nan
        for _ in range(self.steps):
            margin, penalty = objective(images.requires_grad_().clamp(0, 1), targets)
            loss = (penalty - margin).sum()
            images = images.detach() - self.rate * torch.autograd.grad(loss, images)[0]
            best = margin.max().item()
            if abs(loss.item() - previous) < 1e-5 * abs(previous):
                break
            previous = loss.item()
        return best


class MmbdCso(Mmbd):
    """MMBD, searching away from each class's own features (the CSO paper's Eq. 6)."""

    kind = "mmbd-cso"

    images_per_class: NonNegativeInt = 10
    penalty: NonNegativeFloat = 400.0
    """The paper's λ."""

    def _objective(self, case: Case) -> Objective:
        probe = case.probe
        overlap = Cso(probe, case.clean, case.classes)

        def objective(images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
            logits, features = probe(images)
            return margins(logits, targets), self.penalty * overlap(features, targets)

        return objective
