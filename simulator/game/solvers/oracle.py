"""The double oracle (McMahan, Gordon & Blum, 2003): an equilibrium from part of a table."""

from collections.abc import Callable, Iterable, Sequence
from itertools import count, product
from typing import NamedTuple

import numpy as np

from ..payoffs import TIE, Floats, Payoffs, Play
from .dominance import Alive
from .equilibria import equilibria

Measure = Callable[[list[tuple[int, int]]], Sequence[tuple[float, float]]]
"""Both sides' payoffs in each of some cells. No cell is asked for twice."""


class Searched(NamedTuple):
    play: Play
    """An equilibrium of the whole table."""
    tried: Alive
    """Every cell between these strategies was measured."""
    measured: int
    steps: int


def double_oracle(shape: tuple[int, int], measure: Measure) -> Searched:
    """Solve the game of the strategies tried so far, add a best reply to that, and repeat.

    A reply is measured only against the strategies that the opponent plays. A step adds one reply,
    from the side that needs fewer new cells, since the other's might answer a mix that is gone.
    """
    table, tried = _Table(shape, measure), ([0], [0])
    for step in count(1):
        table.fill(product(*tried))
        play = table.equilibrium(tried)
        attacks, defenses = (np.flatnonzero(mix).tolist() for mix in play[:2])
        needs = [list(product(range(shape[0]), defenses)), list(product(attacks, range(shape[1])))]
        for side in sorted((0, 1), key=lambda side: len(table.lacking(needs[side]))):
            table.fill(needs[side])
            if (reply := table.better_reply(side, play, tried[side])) is not None:
                tried[side].append(reply)
                tried[side].sort()
                break
        else:
            return Searched(play, tried, int(table.known.sum()), step)
    raise AssertionError("unreachable")


class _Table:
    def __init__(self, shape: tuple[int, int], measure: Measure) -> None:
        self._measure, self._earned = measure, np.zeros((2, *shape))
        self.known = np.zeros(shape, dtype=bool)

    def lacking(self, cells: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
        return [cell for cell in cells if not self.known[cell]]

    def fill(self, cells: Iterable[tuple[int, int]]) -> None:
        if lacking := self.lacking(cells):
            for cell, payoffs in zip(lacking, self._measure(lacking), strict=True):
                self._earned[:, *cell], self.known[cell] = payoffs, True

    def equilibrium(self, tried: Alive) -> Play:
        found = equilibria(Payoffs.of_matrices(*self._earned).restricted(*tried)).plays[0]
        attacker, defender = map(np.zeros, self.known.shape)
        attacker[tried[0]], defender[tried[1]] = found.attacker, found.defender
        return Play(attacker, defender)

    def better_reply(self, side: int, play: Play, tried: list[int]) -> int | None:
        earned = self._earned[side]
        options: Floats = play.attacker @ earned if side else earned @ play.defender
        enough = options[tried].max() + TIE * np.ptp(earned[self.known])
        return int(options.argmax()) if options.max() > enough else None
