import math

import torch
from pydantic import NonNegativeInt
from torch import Tensor

from .base import Aggregate, Aggregator, Round, normalised
from .columns import merge


class RobustLr(Aggregator):
    """The average, reversed wherever too few clients agree on its sign (Ozdayi et al., 2021)."""

    kind = "robust-lr"

    threshold: NonNegativeInt | None = None
    """The lead in votes that a sign needs. By default √(1.6 n) of n clients, which is the authors'
    4 of 10 and 8 of 40, and always over a tenth of them."""

    @property
    def fewest_clients(self) -> int:
        return 3 if self.threshold is None else max(1, self.threshold)

    def tolerates(self, clients: int) -> int:
        return max(0, self._threshold(clients) - 1)

    def __call__(self, round: Round) -> Aggregate:
        plain = normalised(round.counts).to(round.updates)
        threshold = self._threshold(len(round.clients))

        def work(block: Tensor) -> tuple[Tensor, Tensor]:
            agreed = block.sign().sum(dim=0).abs_().ge_(threshold)
            moves = block.abs().double()
            tally = torch.stack([moves @ (1 - agreed).double(), moves.sum(dim=1)])
            return (plain @ block) * (2 * agreed - 1), tally

        update, (undone, moved) = merge(round.updates, work)
        return Aggregate(update, plain * (1 - (undone / moved).nan_to_num(0)).clamp(min=0))

    def _threshold(self, clients: int) -> int:
        usual = max(round(math.sqrt(1.6 * clients)), clients // 10 + 1)
        return usual if self.threshold is None else self.threshold
