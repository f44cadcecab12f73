"""Every extreme equilibrium of two sides, from the vertices of their best-response polytopes.

Unlike an enumeration of equal supports, this misses nothing when payoffs tie (Avis, Rosenberg,
Savani & von Stengel, 2010).
"""

from collections.abc import Iterator
from itertools import combinations
from math import comb

import numpy as np
from numpy.typing import NDArray

from ..payoffs import TIE, Floats, Play, as_mix

_MOST_BASES = 50_000


def is_enumerable(shape: tuple[int, int]) -> bool:
    return comb(sum(shape), shape[0]) <= _MOST_BASES


def extreme_equilibria(attacker: Floats, defender: Floats) -> Iterator[Play]:
    """Of matrices in [0, 1]: pairs of vertices in which no strategy is both played and beaten."""
    attacks, beaten_defenses = _vertices(1 + defender)
    defenses, beaten_attacks = _vertices(1 + attacker.T)
    for attack, beaten in zip(attacks, beaten_defenses, strict=True):
        clash = beaten_attacks[:, attack > 0].any(1) | (defenses[:, beaten] > 0).any(1)
        yield from (Play(as_mix(attack), as_mix(defense)) for defense in defenses[~clash])


def _vertices(opponent: Floats) -> tuple[Floats, NDArray[np.bool_]]:
    """Those of {x >= 0, x @ opponent <= 1} but the origin, and which replies are beaten at each."""
    points = np.concatenate([_on(opponent, size + 1) for size in range(min(opponent.shape))])
    beaten = points @ opponent < 1 - TIE / 2
    _, distinct = np.unique(np.c_[points > 0, beaten], axis=0, return_index=True)
    distinct.sort()
    return points[distinct], beaten[distinct]


def _on(opponent: Floats, size: int) -> Floats:
    """The vertices at which `size` strategies leave the opponent as many best replies."""
    own, replies = (np.array(list(combinations(range(count), size))) for count in opponent.shape)
    own, replies = own.repeat(len(replies), 0), np.tile(replies, (len(own), 1))
    systems = opponent[own[:, None, :], replies[:, :, None]]
    solvable = np.linalg.slogdet(systems).sign != 0
    own, systems = own[solvable], systems[solvable]
    points = np.zeros((len(own), len(opponent)))
    np.put_along_axis(points, own, np.linalg.solve(systems, np.ones((size, 1)))[..., 0], 1)
    inside = (points >= -TIE).all(1) & (points @ opponent <= 1 + TIE / 2).all(1)
    # A system that only rounding made solvable gives a point on a face, and no vertex.
    points = points[inside][np.linalg.svd(systems[inside], compute_uv=False)[:, -1] > TIE / 100]
    return np.where(points > TIE / 10, points, 0)
