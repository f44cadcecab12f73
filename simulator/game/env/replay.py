"""A measured table, replayed."""

from collections.abc import Sequence

from ..tables import PayoffTable
from .base import Feedback, GameEnv


class TableEnv(GameEnv):
    """A step pays the cell that the players chose, at one of the table's seeds."""

    def __init__(
        self, table: PayoffTable, *, max_cycles: int = 100, render_mode: str | None = None
    ) -> None:
        super().__init__(table.attackers, table.defenders, table.rivals, max_cycles, render_mode)
        self.table = table

    def _play(self, attacks: Sequence[str], defense: str) -> list[Feedback]:
        cells = self.table.at(attacks, defense)
        cell = cells[self._rng.integers(len(cells))]
        earned = [cell.attacker_payoffs[attack] for attack in attacks]
        return [Feedback(payoff) for payoff in (*earned, cell.defender_payoff)]
