"""A solver's answer by name, with its regret and with how sure the seeds are of it."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from .payoffs import TIE, Floats, Payoffs, Play
from .solutions import Confidence, Dominated, Solution
from .solvers.bootstrap import Bootstrap
from .solvers.dominance import Beaten
from .solvers.newton import refined
from .tables import Cell, mean, samples

_MOST_CELLS_SOLVED_AGAIN = 10_000

Recurs = Callable[[Payoffs, Play], bool]
"""Whether another table has a solution on the same strategies."""


class Judge:
    """Names a play, and holds it against the mean table and against those of the bootstrap."""

    def __init__(
        self, names: tuple[Sequence[str], Sequence[str]], by_seed: list[Payoffs], faults: Floats
    ) -> None:
        self.names, self.by_seed, self.faults = names, by_seed, faults
        self.means = mean(by_seed)
        self.bootstrap = Bootstrap(len(by_seed)) if len(by_seed) > 1 else None

    @classmethod
    def of(
        cls, attackers: Sequence[str], defenders: Sequence[str], rivals: int, cells: Sequence[Cell]
    ) -> "Judge":
        by_seed = samples(attackers, defenders, rivals, cells)
        faults = np.zeros(by_seed[0].defender.shape)
        for cell in filter(lambda cell: cell.fault, cells):
            row = by_seed[0].lineups.index[tuple(map(attackers.index, cell.lineup))]
            faults[row, defenders.index(cell.defender)] += 1 / len(by_seed)
        return cls((attackers, defenders), by_seed, faults)

    def equilibrium(self, play: Play) -> Solution:
        return self.solution(play, lambda table, play: refined(table, play) is not None)

    def commitment(self, play: Play, solve: Callable[[Payoffs], Play | None]) -> Solution:
        def recurs(table: Payoffs, play: Play) -> bool:
            again = solve(table)
            return again is not None and np.array_equal(again.defender > 0, play.defender > 0)

        cells = self.faults.size * (len(self.bootstrap.weights) if self.bootstrap else 0)
        return self.solution(play, recurs if cells <= _MOST_CELLS_SOLVED_AGAIN else None)

    def solution(self, play: Play, recurs: Recurs | None = None) -> Solution:
        payoffs, (attackers, defenders) = self.means, self.names
        values, regrets = payoffs.values(play), payoffs.regrets(play)
        members: list[int] = (
            [] if play.lineup is None else payoffs.lineups.members[play.lineup].tolist()
        )
        return Solution(
            attacker=dict(zip(attackers, play.attacker.tolist(), strict=True)),
            defender=dict(zip(defenders, play.defender.tolist(), strict=True)),
            lineup=tuple(attackers[each] for each in members) or None,
            attacker_payoff=values[0],
            defender_payoff=values[1],
            regret=max(regrets),
            attacker_regret=regrets[0],
            defender_regret=regrets[1],
            faulty=float(payoffs.chances(play) @ self.faults @ play.defender),
            confidence=self._confidence(play, recurs),
        )

    def dominated(self, beaten: Beaten) -> Dominated:
        names, gains = self.names[beaten.side], np.array(list(map(beaten.gains, self.by_seed)))
        by = zip(beaten.among[beaten.side], beaten.by.tolist(), strict=True)
        stability = None
        if self.bootstrap:
            drawn, tie = self.bootstrap.weights @ gains, TIE * np.abs(gains).max()
            held = (drawn.min(1) > (tie if beaten.strictly else -tie)) & (drawn.max(1) > tie)
            stability = self.bootstrap.share(held)
        return Dominated(
            side="defender" if beaten.side else "attacker",
            strategy=names[beaten.strategy],
            by={names[strategy]: share for strategy, share in by if share},
            strictly=beaten.strictly,
            margin=max(0.0, gains.mean(0).min()),
            round=beaten.round,
            stability=stability,
        )

    def values_by_seed(self, play: Play) -> Floats:
        """[side, seed]."""
        return np.array([table.values(play) for table in self.by_seed]).T

    def _confidence(self, play: Play, recurs: Recurs | None) -> Confidence | None:
        if not (bootstrap := self.bootstrap):
            return None
        attacker, defender = map(bootstrap.interval, self.values_by_seed(play))
        return Confidence(
            attacker_payoff=attacker,
            defender_payoff=defender,
            regret=bootstrap.quantile([max(table.regrets(play)) for table in self._drawn], 0.95),
            stability=recurs and bootstrap.share([recurs(table, play) for table in self._drawn]),
        )

    @cached_property
    def _drawn(self) -> list[Payoffs]:
        weights = self.bootstrap.weights if self.bootstrap else ()
        return [mean(self.by_seed, each) for each in weights]
