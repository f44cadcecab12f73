"""Lemke and Howson's paths, each of which ends in an equilibrium of two sides."""

from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..payoffs import Floats, Play, as_mix

_SIDE_BY_SIDE = 8


def path_ends(attacker: Floats, defender: Floats, *, exact: bool = False) -> Iterator[Play | None]:
    """An item a pivot: None, or the play that a path ends in.

    Paths differ in length a thousandfold, so several advance in turn. In floats, rounding may end
    one early or in no equilibrium. `exact` is slow, and cannot fail.
    """
    waiting = (_path(attacker, defender, label, exact) for label in range(sum(attacker.shape)))
    paths = deque(islice(waiting, _SIDE_BY_SIDE))
    while paths:
        path = paths.popleft()
        try:
            yield next(path)
            paths.append(path)
        except StopIteration:
            paths.extend(islice(waiting, 1))


def _path(attacker: Floats, defender: Floats, dropped: int, exact: bool) -> Iterator[Play | None]:
    rows, columns = attacker.shape
    attacks = _Tableau(np.c_[1 + defender.T, np.eye(columns)], rows, exact)
    defenses = _Tableau(np.c_[np.eye(rows), 1 + attacker], 0, exact)
    moving, resting = (attacks, defenses) if dropped < rows else (defenses, attacks)
    label = dropped
    while (label := moving.enter(label)) != dropped:
        if label is None:
            return
        moving, resting = resting, moving
        yield None
    attack, defense = attacks.point()[:rows], defenses.point()[rows:]
    if attack.max() > 0 and defense.max() > 0:
        yield Play(as_mix(attack), as_mix(defense))


class _Tableau:
    """Column i holds the variable with label i, and the last one the values of the basic ones."""

    def __init__(self, constraints: Floats, first_slack: int, exact: bool) -> None:
        table = np.c_[constraints, np.ones(len(constraints))]
        self._table: NDArray[Any] = np.vectorize(Fraction, [object])(table) if exact else table
        self._basis = first_slack + np.arange(len(table))
        self._tie_breakers = [-1, *self._basis.tolist()]
        self._least_pivot, self._tie = (0, 0) if exact else (1e-10, 1e-12)

    def enter(self, label: int) -> int | None:
        """Pivot, and return the label that leaves. Ties go lexicographically, so no path cycles."""
        table, entering = self._table, self._table[:, label]
        (rows,) = (entering > self._least_pivot).nonzero()
        if not len(rows):
            return None
        for column in self._tie_breakers:
            ratios = table[rows, column] / entering[rows]
            if len(rows := rows[ratios <= ratios.min() + self._tie]) == 1:
                break
        row = rows[0]
        pivot = table[row] / entering[row]
        table -= entering[:, None] * pivot
        table[row] = pivot
        leaving, self._basis[row] = int(self._basis[row]), label
        return leaving

    def point(self) -> Floats:
        values = np.zeros(self._table.shape[1] - 1)
        values[self._basis] = self._table[:, -1]
        return values
