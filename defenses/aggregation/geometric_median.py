from pydantic import PositiveFloat, PositiveInt

from .base import Aggregate, MajorityRule, Round, normalised
from .columns import centred_gram, weighted_sum

_SETTLED = 1e-9


class GeometricMedian(MajorityRule):
    """The point with the least total distance to the updates: RFA (Pillutla et al., 2022)."""

    kind = "geometric-median"

    iterations: PositiveInt = 1000
    """The most steps of Weiszfeld's algorithm. It stops when no client's weight changes."""
    smoothing: PositiveFloat = 1e-5
    """Shorter distances count as this one."""

    def __call__(self, round: Round) -> Aggregate:
        # Every iterate is a mix of the updates, so its distances follow from their inner products.
        inner, counts = centred_gram(round.updates), round.counts.cpu().double()
        shares = normalised(counts)
        for _ in range(self.iterations):
            towards = (inner * shares).sum(dim=1)
            distances = (inner.diag() - 2 * towards + shares @ towards).clamp(min=0).sqrt()
            before, shares = shares, normalised(counts / distances.clamp(min=self.smoothing))
            if shares.allclose(before, rtol=_SETTLED, atol=0):
                break
        return Aggregate(weighted_sum(shares, round.updates), shares)
