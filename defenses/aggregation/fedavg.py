from .base import Aggregate, Aggregator, Round, normalised
from .columns import weighted_sum


class FedAvg(Aggregator):
    """The average of the updates, weighted by image counts (McMahan et al., 2017)."""

    kind = "fedavg"

    def __call__(self, round: Round) -> Aggregate:
        shares = normalised(round.counts)
        return Aggregate(weighted_sum(shares, round.updates), shares)
