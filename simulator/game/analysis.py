"""Every solution of a table."""

import logging
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .graphs import sinks
from .judging import Judge
from .payoffs import Payoffs, Play
from .solutions import BestResponses, Dynamics, Rivalry, Solutions
from .solvers.commitments import maximin, stackelberg
from .solvers.dominance import eliminated, weakly_dominated
from .solvers.equilibria import best_defenses, equilibria, stable_lineups
from .solvers.replicator import replicate
from .tables import PayoffTable

DWARFED = (
    "One payoff is so far from the others that they may count as tied, and the solutions may be "
    "wrong. If it only rules a play out, a thousand times the others' size will do."
)


def analyse(table: PayoffTable) -> Solutions:
    """Solve a table in every way, storing nothing."""
    judge = Judge.of(table.attackers, table.defenders, table.rivals, table.cells)
    payoffs = judge.means
    if payoffs.dwarfed:
        logging.getLogger("backfire").warning(DWARFED)
    beaten, alive = eliminated(payoffs)
    plays, complete = equilibria(payoffs, alive)
    announced = stackelberg(payoffs)
    return Solutions(
        equilibria=tuple(map(judge.equilibrium, plays)),
        complete=complete and not payoffs.dwarfed,
        zero_sum=payoffs.zero_sum,
        maximin=judge.commitment(maximin(payoffs), maximin),
        stackelberg=announced and judge.commitment(announced, stackelberg),
        dominated=tuple(map(judge.dominated, [*beaten, *weakly_dominated(payoffs, alive)])),
        best_responses=_best_responses(table, payoffs),
        sinks=sinks(table),
        dynamics=_dynamics(judge),
        rivalry=_rivalry(table, judge, plays[0]) if table.rivals > 1 else None,
    )


def _best_responses(table: PayoffTable, payoffs: Payoffs) -> BestResponses:
    return BestResponses(
        attacker=_replies(stable_lineups(payoffs).T, table.defenders, table.attacks),
        defender=_replies(best_defenses(payoffs), table.attacks, table.defenders),
    )


def _replies(
    best: NDArray[np.bool_], against: Sequence[str], among: Sequence[str]
) -> dict[str, tuple[str, ...]]:
    replies = (tuple(among[each] for each in np.flatnonzero(row).tolist()) for row in best)
    return dict(zip(against, replies, strict=True))


def _dynamics(judge: Judge) -> Dynamics:
    course, (attackers, defenders) = replicate(judge.means), judge.names
    return Dynamics(
        times=course.times.tolist(),
        attacker=dict(zip(attackers, course.attacker.round(5).T.tolist(), strict=True)),
        defender=dict(zip(defenders, course.defender.round(5).T.tolist(), strict=True)),
        settled=course.settled,
        outcome=judge.solution(course.outcome),
    )


def _rivalry(table: PayoffTable, rivals: Judge, apart: Play) -> Rivalry:
    shared = [Payoffs.of_matrices(each.coalition, each.defender) for each in rivals.by_seed]
    allies = Judge((table.attacks, table.defenders), shared, rivals.faults)
    together = equilibria(allies.means).plays[0]
    costs = allies.values_by_seed(together)[0] - rivals.values_by_seed(apart)[0]
    return Rivalry(
        coalition=allies.equilibrium(together),
        cost=costs.mean(),
        interval=rivals.bootstrap and rivals.bootstrap.interval(costs),
    )
