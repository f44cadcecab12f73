"""Tables that the seeds might have given instead."""

from math import comb

import numpy as np
from numpy.typing import ArrayLike

from ..payoffs import Floats, lineups

_DRAWS = 200


class Bootstrap:
    """Whole seeds are drawn, since one seed's cells share their data, triggers and targets.

    Up to five seeds there are few ways to draw, and each is taken with its exact chance.
    """

    def __init__(self, seeds: int) -> None:
        even = np.full(seeds, 1 / seeds)
        if comb(2 * seeds - 1, seeds) <= _DRAWS:
            counts, chances = lineups(seeds, seeds).counts, lineups(seeds, seeds).chances(even)
        else:
            counts = np.random.default_rng(0).multinomial(seeds, even, _DRAWS)
            chances = np.full(_DRAWS, 1 / _DRAWS)
        self.weights: Floats = counts / seeds
        """Of each seed in each table: [tables, seeds]."""
        self._chances = chances

    def share(self, held: ArrayLike) -> float:
        return round(float(self._chances @ np.asarray(held)), 12)

    def quantile(self, values: ArrayLike, level: float) -> float:
        found = np.quantile(np.asarray(values), level, weights=self._chances, method="inverted_cdf")
        return float(found)

    def interval(self, by_seed: ArrayLike) -> tuple[float, float]:
        """The middle 95% of a mean over seeds."""
        means = self.weights @ np.asarray(by_seed)
        return self.quantile(means, 0.025), self.quantile(means, 0.975)
