"""Nash equilibria, by whichever method suits the game's form and size."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..payoffs import TIE, Payoffs, Play, unit
from .commitments import saddle
from .dominance import Alive, eliminated
from .newton import refined, root_from
from .pivoting import path_ends
from .vertices import extreme_equilibria, is_enumerable

MOST_LISTED = 64

# Each pair is the effort to spend once an equilibrium is known, and while none is.
_PIVOTS = 2_000, 200_000
_STARTS = 40, 1_000


class Equilibria(NamedTuple):
    plays: list[Play]
    """The worst for the defender first, and of equal ones the simplest."""
    complete: bool


def equilibria(payoffs: Payoffs, alive: Alive | None = None) -> Equilibria:
    """`alive` is what `eliminated` leaves, if that is known.

    Two sides always get an exact one. Rivals get the nearest play if the search finds none.
    """
    alive = alive or eliminated(payoffs)[1]
    game = payoffs.restricted(*alive).scaled
    if game.rivals > 1 and game.shape[0] > 1:
        plays, complete = [*_pure(game), *_among_rivals(game)], False
    else:
        plays, complete = _between_sides(game)
    plays = _distinct(sorted(plays, key=lambda play: _rank(game, play)))
    listed = [_widened(payoffs, game, alive, play) for play in plays[:MOST_LISTED]]
    return Equilibria(listed, complete and len(plays) <= MOST_LISTED)


def stable_lineups(game: Payoffs) -> NDArray[np.bool_]:
    """Where no attacker would switch: [lineup, defender's strategy]."""
    earned, stable = game.scaled.attacker, np.ones(game.defender.shape, dtype=bool)
    for rows, content in zip(game.joined.T, earned >= earned.max(0) - TIE, strict=True):
        stable[rows] &= content
    return stable


def best_defenses(game: Payoffs) -> NDArray[np.bool_]:
    """Where the defender would not switch: [lineup, defender's strategy]."""
    return game.scaled.defender >= game.scaled.defender.max(1, keepdims=True) - TIE


def _pure(game: Payoffs) -> list[Play]:
    cells = np.argwhere(stable_lineups(game) & best_defenses(game))
    worst = cells[np.argsort(game.defender[*cells.T], kind="stable")[: MOST_LISTED + 1]]
    return [game.pure(row, unit(game.shape[1], column)) for row, column in worst.tolist()]


def _between_sides(game: Payoffs) -> Equilibria:
    attacker, defender = game.attacker[:, 0], game.defender
    game = Payoffs.of_matrices(attacker, defender)  # rivals with one strategy left are one side
    if is_enumerable(game.shape):
        found = [refined(game, play) for play in extreme_equilibria(attacker, defender)]
        if plays := [play for play in found if play]:
            return Equilibria(plays, len(plays) == len(found))
    plays = _pure(game)
    if game.zero_sum:  # all its equilibria are worth the same, so one will do
        attack, defense, _ = saddle(attacker)
        if plays := plays or list(_exact(game, [Play(attack, defense)])):
            return Equilibria(plays, False)
    ends = path_ends(attacker, defender)
    plays += _exact(game, islice(ends, _PIVOTS[0]))
    last_resorts = chain(islice(ends, _PIVOTS[1]), path_ends(attacker, defender, exact=True))
    return Equilibria(plays or [next(_exact(game, last_resorts))], False)


def _among_rivals(game: Payoffs) -> list[Play]:
    """Those in which every rival draws from one mix. One exists, yet a search may miss it."""
    rng, plays, near = np.random.default_rng(0), [], []
    for attempt in range(_STARTS[1]):
        if plays and attempt >= _STARTS[0]:
            break
        evenness = 1 / (1 + attempt % 3)
        attack, defense = (rng.dirichlet(np.full(size, evenness)) for size in game.shape)
        start = Play(attack, defense)
        near.append(root_from(game, start) or start)
        plays += _exact(game, near[-1:])
    return plays or ([] if _pure(game) else [min(near, key=lambda play: max(game.regrets(play)))])


def _exact(game: Payoffs, candidates: Iterable[Play | None]) -> Iterator[Play]:
    return filter(None, (refined(game, play) for play in candidates if play))


def _rank(game: Payoffs, play: Play) -> tuple[float, int]:
    return round(game.values(play)[1], 9), int(
        np.count_nonzero(np.r_[play.attacker, play.defender])
    )


def _distinct(plays: Iterable[Play]) -> list[Play]:
    found: dict[object, Play] = {}
    for play in plays:
        found.setdefault((play.lineup, *np.r_[play.attacker, play.defender].round(6)), play)
    return list(found.values())


def _widened(payoffs: Payoffs, game: Payoffs, alive: Alive, play: Play) -> Play:
    """A play of the game that `alive` leaves, as one of the whole."""
    attacker, defender = map(np.zeros, payoffs.shape)
    attacker[alive[0]], defender[alive[1]] = play.attacker, play.defender
    if play.lineup is None:
        return Play(attacker, defender)
    members = tuple(alive[0][each] for each in game.lineups.members[play.lineup])
    return Play(attacker, defender, payoffs.lineups.index[members])
