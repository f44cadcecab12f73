"""One update of a model's weights."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from typing import Self

import torch
from torch import Tensor, nn

from ..devices import keep_to_one_thread
from ..inference import device_of
from ..models import Classifier
from .jobs import Batch, LossTerm
from .optimizer import Optimizer

_TINY_MODEL_PARAMETERS = 100_000
_MOST_LANES = 4  # beyond this, Python's lock is the limit
_FEWEST_LANE_IMAGES = 32


def count_lanes(model: Classifier, threads: int, batch_size: int) -> int:
    """Into how many parts, each on its own core, a batch is best split.

    A tiny model's operations are too short to share between cores. Splitting the batch gives the
    same gradient, unless a layer such as BatchNorm looks across images.
    """
    tiny = sum(parameter.numel() for parameter in model.parameters()) < _TINY_MODEL_PARAMETERS
    if device_of(model).type != "cpu" or not tiny or list(model.network.buffers()):
        return 1
    return max(1, min(threads, _MOST_LANES, batch_size // _FEWEST_LANE_IMAGES))


class Step:
    """Updates the model on a batch. Running totals stay on the device until they are taken."""

    def __init__(
        self, model: Classifier, optimizer: Optimizer, losses: Sequence[LossTerm], lanes: int
    ) -> None:
        self._model, self._optimizer, self._losses, self._lanes = model, optimizer, losses, lanes
        self._totals = optimizer.lr.new_zeros(2)
        self._helpers = ThreadPoolExecutor(lanes, "lane", keep_to_one_thread)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._helpers.shutdown()

    def __call__(self, *batch: Tensor) -> None:
        size = len(batch[0])
        own, *others = map(Batch, *(tensor.chunk(self._lanes) for tensor in batch))
        pending = [self._helpers.submit(self._gradients, part, size) for part in others]
        results = [self._gradients(own, size), *(lane.result() for lane in pending)]
        totals, *gradients = (reduce(torch.add, parts) for parts in zip(*results, strict=True))
        self._optimizer.step(gradients)
        self._totals += totals

    def take_totals(self) -> list[float]:
        """The sums of the batches' losses and accuracies since the last call."""
        totals = self._totals.tolist()
        self._totals.zero_()
        return totals

    def _gradients(self, part: Batch, batch_size: int) -> tuple[Tensor, ...]:
        """This part's share of the batch's loss and accuracy, then of each gradient."""
        bf16 = self._optimizer.training.precision == "bf16"
        with torch.autocast(part.images.device.type, torch.bfloat16, bf16, cache_enabled=False):
            logits = self._model(part.images).float()
            loss = nn.functional.cross_entropy(logits, part.targets)
            for term in self._losses:
                loss = loss + term(self._model, part, logits)
        loss = loss * (len(logits) / batch_size)
        accuracy = (logits.argmax(1) == part.targets.argmax(1)).sum() / batch_size
        gradients = torch.autograd.grad(loss, self._optimizer.parameters, materialize_grads=True)
        return torch.stack([loss.detach(), accuracy]), *gradients
