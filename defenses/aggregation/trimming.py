"""Rules that keep the middle values of each coordinate (Yin et al., 2018)."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from .base import Aggregate, Aggregator, MajorityRule, Round, normalised
from .columns import merge, sorted_columns


class Median(MajorityRule):
    """The median of each coordinate (Yin et al., 2018)."""

    kind = "median"

    def __call__(self, round: Round) -> Aggregate:
        return _trimmed_mean(round.updates, self.tolerates(len(round.clients)))


class TrimmedMean(Aggregator):
    """The mean of each coordinate without its largest and smallest values (Yin et al., 2018)."""

    kind = "trimmed-mean"

    trim: Annotated[float, Field(ge=0, lt=0.5)] = 0.2
    """The share of the clients cut from each end, rounded down but to no fewer than one."""

    @property
    def fewest_clients(self) -> int:
        return 3 if self.trim else 1

    def tolerates(self, clients: int) -> int:
        cut = int(self.trim * clients + 1e-9)  # 0.29 * 100 falls just short of 29
        return min(max(1, cut), (clients - 1) // 2) if self.trim else 0

    def __call__(self, round: Round) -> Aggregate:
        return _trimmed_mean(round.updates, self.tolerates(len(round.clients)))


def mean_of_kept(block: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of each column's `kept` values, which are sorted, and each client's part in them.

    Clients with equal values share the credit, so that their order does not matter.
    """
    lowest, highest = kept[:, 0].contiguous(), kept[:, -1].contiguous()
    inside = block.clamp(lowest, highest).eq_(block)
    return kept.mean(dim=1), inside @ torch.reciprocal(inside.sum(dim=0))


def _trimmed_mean(updates: Tensor, cut: int) -> Aggregate:
    middle = slice(cut, len(updates) - cut)
    update, parts = merge(
        updates, lambda block: mean_of_kept(block, sorted_columns(block)[:, middle])
    )
    return Aggregate(update, normalised(parts))
