"""Two ways to fill a table: every cell, or those that a double oracle asks for."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from .analysis import analyse
from .judging import Judge
from .results import Search
from .solvers.oracle import double_oracle
from .tables import PayoffTable, Profile, profiles
from .utility import Facts, Utility


class Question(NamedTuple):
    attackers: tuple[str, ...]
    defenders: tuple[str, ...]
    rivals: int
    utility: Utility
    measure: Callable[[Sequence[Profile]], Sequence[Facts]]
    """The facts of each profile at each seed."""


def in_full(question: Question) -> dict[str, Any]:
    """The fields of a solved game."""
    attackers, defenders, rivals, utility, measure = question
    runs = tuple(measure(list(profiles(attackers, defenders, rivals))))
    cells = tuple(map(utility, runs))
    table = PayoffTable(attackers=attackers, defenders=defenders, rivals=rivals, cells=cells)
    return dict(analyse(table)) | {"table": table, "utility": utility, "runs": runs}


def by_oracle(question: Question) -> dict[str, Any]:
    """The same for the strategies that it tried, but with an equilibrium of the whole game."""
    attackers, defenders, _, utility, measure = question
    known: dict[Profile, list[Facts]] = {}

    def mean_payoffs(profile: Profile) -> tuple[float, float]:
        cells = list(map(utility, known[profile]))
        attacker = fmean(cell.attacker_payoffs[profile.attack] for cell in cells)
        return attacker, fmean(cell.defender_payoff for cell in cells)

    def ask(places: list[tuple[int, int]]) -> list[tuple[float, float]]:
        wanted = [Profile((attackers[row],), defenders[column]) for row, column in places]
        for run in measure(wanted):
            known.setdefault(run.profile, []).append(run)
        return list(map(mean_payoffs, wanted))

    def recall(wanted: Sequence[Profile]) -> list[Facts]:
        return [run for profile in wanted for run in known[profile]]

    play, (rows, columns), measured, steps = double_oracle((len(attackers), len(defenders)), ask)
    tried = tuple(attackers[row] for row in rows), tuple(defenders[column] for column in columns)
    runs = recall(list(known))
    # The cells that are lacking lie where nobody plays, so they enter no payoff and no regret.
    judge = Judge.of(attackers, defenders, 1, list(map(utility, runs)))
    return in_full(Question(*tried, 1, utility, recall)) | {
        "equilibria": [judge.equilibrium(play)],
        "complete": False,
        "runs": runs,
        "search": Search(attackers=attackers, defenders=defenders, measured=measured, steps=steps),
    }
