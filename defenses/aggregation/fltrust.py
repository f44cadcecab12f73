from ...learning.errors import InputError
from .base import Aggregate, Aggregator, Round, normalised
from .columns import norms, products, weighted_sum

_NEGLIGIBLE = 1e-20
"""Stretching a shorter update to the server's length could overflow."""


class FlTrust(Aggregator):
    """Updates weighted by their agreement with the server's own: FLTrust (Cao et al., 2021)."""

    kind = "fltrust"
    needs_root = True

    def __call__(self, round: Round) -> Aggregate:
        updates, root = round.updates, round.root_update
        if root is None:
            raise InputError(f"{self.name} needs the server's own update on trusted images")
        lengths = norms(updates)
        inverse_lengths = lengths.reciprocal().where(lengths > _NEGLIGIBLE, 0)
        trust = normalised((products(updates, root) * inverse_lengths).clamp(min=0))
        return Aggregate(weighted_sum(trust * inverse_lengths * norms(root[None]), updates), trust)
