"""The published rules that turn one statistic for each class into a verdict."""

import math
from collections.abc import Sequence

from .base import Finding

_SIGNIFICANCE = 0.05
_FEWEST_CLASSES = 5


def gamma_rule(scores: Sequence[float]) -> Finding:
    """Is the largest score too large for a gamma distribution fitted to the others?"""
    from scipy.stats import gamma

    if not all(map(math.isfinite, scores)):
        return Finding(verdict="inconclusive", note="the search did not give finite scores")
    *others, largest = sorted(scores)
    if len(scores) < _FEWEST_CLASSES or others[0] == others[-1]:
        note = "too few distinct scores to fit a distribution to"
        return Finding(verdict="inconclusive", scores=tuple(scores), note=note)
    p_value = 1 - (1 - float(gamma.sf(largest, *gamma.fit(others)))) ** len(scores)
    suspects = (scores.index(largest),) if p_value <= _SIGNIFICANCE else ()
    verdict = "backdoor" if suspects else "clean"
    return Finding(verdict=verdict, suspects=suspects, scores=tuple(scores), p_value=p_value)
