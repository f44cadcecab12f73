"""Strategies that another one, or a mix of others, beats whatever the opponents do."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

from ..payoffs import TIE, Floats, Payoffs, unit
from .commitments import saddle

Alive = tuple[list[int], list[int]]
"""Some of the attackers' strategies, and some of the defender's."""


class Beaten(NamedTuple):
    side: int
    """0 for the attackers, 1 for the defender."""
    strategy: int
    by: Floats
    """A mix of its side's strategies in `among`."""
    among: Alive
    round: int
    strictly: bool

    def gains(self, payoffs: Payoffs) -> Floats:
        """What `by` earns above it, against each choice of the opponents."""
        earned = _earnings(payoffs.restricted(*self.among), self.side)
        return self.by @ earned - earned[self.among[self.side].index(self.strategy)]


def eliminated(payoffs: Payoffs) -> tuple[list[Beaten], Alive]:
    """Remove strictly dominated strategies until none is left. No equilibrium uses one."""
    beaten, alive = [], _all(payoffs)
    for number in count(1):
        game = payoffs.restricted(*alive).scaled
        found = [
            Beaten(side, alive[side][row], by, alive, number, strictly=True)
            for side in (0, 1)
            for row, by in _strictly(_earnings(game, side))
        ]
        if not found:
            break
        beaten += found
        gone = {(each.side, each.strategy) for each in found}
        attackers, defenders = (
            [s for s in alive[side] if (side, s) not in gone] for side in (0, 1)
        )
        alive = attackers, defenders
    return beaten, alive


def weakly_dominated(payoffs: Payoffs, alive: Alive) -> Iterator[Beaten]:
    """Those of `alive` that one other strategy never trails and sometimes beats."""
    for side in (0, 1):
        earned = _earnings(payoffs.scaled, side)
        for row in alive[side]:
            gains = earned - earned[row]
            if (better := (gains.min(1) >= -TIE) & (gains.max(1) > TIE)).any():
                by = unit(len(earned), np.where(better, gains.sum(1), -1).argmax())
                yield Beaten(side, row, by, _all(payoffs), 1, strictly=False)


def _strictly(earned: Floats) -> Iterator[tuple[int, Floats]]:
    for row in _never_seen_best(earned):
        gains = earned - earned[row]
        if (least := gains.min(1)).max() > TIE:
            yield row, unit(len(earned), least.argmax())
        elif (mixed := saddle(gains)).value > TIE:
            yield row, mixed.own


def _never_seen_best(earned: Floats) -> list[int]:
    """A best reply to anything is undominated, so a few guesses spare most linear programs."""
    lead = earned - earned.mean(0)
    flattering = [np.exp(keenness * lead) for keenness in (0, 3, 10, 30)]
    guesses = np.concatenate([each / each.sum(1, keepdims=True) for each in flattering])
    outcomes = np.c_[earned, earned @ guesses.T]
    return np.flatnonzero((outcomes < outcomes.max(0) - TIE).all(1)).tolist()


def _earnings(payoffs: Payoffs, side: int) -> Floats:
    """[own strategy, the opponents' choices]."""
    return payoffs.defender.T if side else payoffs.attacker.reshape(len(payoffs.attacker), -1)


def _all(payoffs: Payoffs) -> Alive:
    return list(range(payoffs.shape[0])), list(range(payoffs.shape[1]))
