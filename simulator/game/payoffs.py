"""A game as arrays. One attacking side is the case of a single rival."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import combinations_with_replacement
from math import factorial, prod
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

TIE = 1e-11
"""Payoffs this close are equal, in a game that is scaled to [0, 1]."""


class Lineups:
    """Every way in which some rivals can choose among strategies, regardless of who chose which."""

    def __init__(self, strategies: int, rivals: int) -> None:
        listed = list(combinations_with_replacement(range(strategies), rivals))
        self.index = {lineup: row for row, lineup in enumerate(listed)}
        self.members: Indices = np.array(listed, dtype=np.intp).reshape(len(listed), rivals)
        self.counts: Indices = (self.members[..., None] == np.arange(strategies)).sum(1)
        repeats = (prod(map(factorial, Counter(lineup).values())) for lineup in listed)
        self._orderings = np.array([factorial(rivals) / each for each in repeats])

    def __len__(self) -> int:
        return len(self.index)

    def chances(self, mix: Floats) -> Floats:
        """Of each lineup, if every rival draws from `mix` by itself."""
        return self._orderings * mix[self.members].prod(1)

    def slopes(self, mix: Floats) -> Floats:
        """The derivatives of `chances`: [lineups, strategies]."""
        slopes, rows = np.zeros(self.counts.shape), np.arange(len(self))
        for seat, chosen in enumerate(self.members.T):
            slopes[rows, chosen] += np.delete(mix[self.members], seat, 1).prod(1)
        return self._orderings[:, None] * slopes


lineups = cache(Lineups)


@cache
def _joined(strategies: int, rivals: int) -> Indices:
    """The lineup that the other rivals make with one more strategy: [others, strategies]."""
    index, others = lineups(strategies, rivals).index, lineups(strategies, rivals - 1).index
    return np.array([[index[*sorted((*rest, s))] for s in range(strategies)] for rest in others])


class Play(NamedTuple):
    """What each side does."""

    attacker: Floats
    """The mix that every rival draws from, or with a `lineup`, each strategy's share of it."""
    defender: Floats
    lineup: int | None = None
    """Set where rivals play unlike pure strategies."""


@dataclass(frozen=True, eq=False)
class Payoffs:
    attacker: Floats
    """[own strategy, lineup of the other rivals, defender's strategy]."""
    defender: Floats
    """[lineup of all the rivals, defender's strategy]."""
    rivals: int = 1

    @classmethod
    def of_matrices(cls, attacker: ArrayLike, defender: ArrayLike) -> Self:
        """Two sides. Each matrix has a row an attacker strategy, and a column a defender's."""
        return cls(np.asarray(attacker, dtype=float)[:, None], np.asarray(defender, dtype=float))

    @property
    def shape(self) -> tuple[int, int]:
        """How many strategies the attackers have, and the defender."""
        return len(self.attacker), self.defender.shape[1]

    @property
    def lineups(self) -> Lineups:
        return lineups(len(self.attacker), self.rivals)

    @property
    def others(self) -> Lineups:
        return lineups(len(self.attacker), self.rivals - 1)

    @property
    def joined(self) -> Indices:
        return _joined(len(self.attacker), self.rivals)

    @cached_property
    def coalition(self) -> Floats:
        """The attackers' mean payoff: [lineup, defender's strategy]."""
        total = np.zeros(self.defender.shape)
        for strategy, rows in enumerate(self.joined.T):
            total[rows] += self.lineups.counts[rows, strategy, None] * self.attacker[strategy]
        return total / self.rivals

    @cached_property
    def scaled(self) -> Self:
        """Each side's payoffs stretched over [0, 1], which changes no solution."""
        return replace(self, attacker=_stretched(self.attacker), defender=_stretched(self.defender))

    @property
    def zero_sum(self) -> bool:
        """Whether the defender's loss is the attackers' gain, in whatever units."""
        return bool(np.ptp(_stretched(self.coalition) + self.scaled.defender) <= TIE)

    @cached_property
    def dwarfed(self) -> bool:
        """Whether a vast payoff, such as -1e9 for "never", leaves the others as good as tied."""
        return _is_dwarfed(self.attacker) or _is_dwarfed(self.defender)

    def restricted(self, attackers: Sequence[int], defenders: Sequence[int]) -> Self:
        """With only these strategies, each list in rising order."""
        gone = np.delete(np.arange(len(self.attacker)), attackers)
        others, rows = (~each.counts[:, gone].any(1) for each in (self.others, self.lineups))
        attacker = self.attacker[list(attackers)][:, others][..., list(defenders)]
        return replace(self, attacker=attacker, defender=self.defender[rows][:, list(defenders)])

    def pure(self, lineup: int, defender: Floats) -> Play:
        shares = self.lineups.counts[lineup] / self.rivals
        return Play(shares, defender, None if shares.max() == 1 else lineup)

    def seats(self, lineup: int) -> list[tuple[int, int]]:
        """Each strategy in a lineup, with the lineup of the others that its player faces."""
        members = self.lineups.members[lineup].tolist()
        faced = ((*members[:seat], *members[seat + 1 :]) for seat in range(self.rivals))
        return list(
            dict(zip(members, map(self.others.index.__getitem__, faced), strict=True)).items()
        )

    def attacker_options(self, mix: Floats, defender: Floats) -> Floats:
        """What each strategy earns a rival, if the others draw from `mix`."""
        return self.attacker @ defender @ self.others.chances(mix)

    def chances(self, play: Play) -> Floats:
        if play.lineup is None:
            return self.lineups.chances(play.attacker)
        return unit(len(self.lineups), play.lineup)

    def values(self, play: Play) -> tuple[float, float]:
        """What an attacker can expect, and the defender."""
        cells = np.outer(self.chances(play), play.defender)
        return float((cells * self.coalition).sum()), float((cells * self.defender).sum())

    def regrets(self, play: Play) -> tuple[float, float]:
        """The most that an attacker gains by changing its strategy alone, and the defender."""
        if play.lineup is None:
            options = self.attacker_options(play.attacker, play.defender)
            gain = options.max() - options @ play.attacker
        else:
            facing = self.attacker @ play.defender
            gain = max(facing[:, k].max() - facing[s, k] for s, k in self.seats(play.lineup))
        options = self.chances(play) @ self.defender
        return max(0.0, float(gain)), max(0.0, float(options.max() - options @ play.defender))

    def is_equilibrium(self, play: Play) -> bool:
        return max(self.scaled.regrets(play)) <= TIE


def unit(size: int, index: int | np.integer[Any]) -> Floats:
    """A pure strategy as a mix."""
    return (np.arange(size) == index).astype(float)


def as_mix(weights: ArrayLike) -> Floats:
    """Weights as probabilities, without the dust that a solver leaves."""
    weights = np.asarray(weights, dtype=float)
    kept = np.where(weights > 1e-12 * weights.max(), weights, 0)
    return kept / kept.sum()


def _is_dwarfed(payoffs: Floats) -> bool:
    levels = np.unique(payoffs)
    steps = np.diff(levels)
    steps = np.sort(steps[steps > 1e-9 * np.maximum(1, np.abs(levels[1:]))])  # not mere rounding
    return bool(len(steps) and steps[(len(steps) - 1) // 2] < 1_000 * TIE * np.ptp(levels))


def _stretched(payoffs: Floats) -> Floats:
    spread = np.ptp(payoffs)
    only_rounding = spread <= 1e-14 * np.abs(payoffs).max()
    return np.zeros(payoffs.shape) if only_rounding else (payoffs - payoffs.min()) / spread
