from .base import Aggregate, Aggregator, Round


class FedAvg(Aggregator):
    """The average of the updates, weighted by image counts (McMahan et al., 2017)."""

    kind = "fedavg"

    def __call__(self, round: Round) -> Aggregate:
        shares = round.counts / round.counts.sum()
        return Aggregate(shares @ round.updates, shares)
