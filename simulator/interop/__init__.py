"""Backfire's aggregators, attacks and scores inside a Flower app of your own."""

from ... import learning as _  # noqa: F401  (its network switches must precede Flower's import)
from .nodes import identify
from .poisoning import Poisoned
from .scoring import AttackScorer
from .strategy import AggregatorStrategy, RoundReport

__all__ = ["AggregatorStrategy", "AttackScorer", "Poisoned", "RoundReport", "identify"]
