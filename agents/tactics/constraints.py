"""What keeps an attacker's local training close to the global model."""

import torch
from torch import Tensor, nn

from ...learning.models import Classifier
from ...learning.packing import Array, Weights
from ...learning.training import Batch, Constraint, LossTerm


class WithinBall(Constraint):
    """Projects the change onto a ball around the global model."""

    kind = "within-ball"

    radius: float

    def __call__(self, change: Tensor) -> None:
        change.mul_((self.radius / change.norm().clamp(min=1e-30)).clamp(max=1))


class Untouched(Constraint):
    """Undoes the change of some coordinates, whether gradient, momentum or decay made it."""

    kind = "untouched"

    coordinates: Array

    def __call__(self, change: Tensor) -> None:
        change.index_fill_(0, self.coordinates.to(change.device), 0)


class Nearness(LossTerm):
    """Trades a share of the cross-entropy for the distance from the weights `start`."""

    kind = "nearness"
    static = True

    share: float
    start: Weights

    def __call__(self, model: Classifier, batch: Batch, logits: Tensor) -> Tensor:
        parameters = model.network.named_parameters()
        distance = torch.stack([(value - self.start[name]).norm() for name, value in parameters])
        return self.share * (distance.norm() - nn.functional.cross_entropy(logits, batch.targets))
