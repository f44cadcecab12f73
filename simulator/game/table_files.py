"""A table of payoffs as a CSV file."""

import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...learning.errors import InputError
from ...learning.files import read_text
from .spreadsheets import Numbers, Row, read_rows
from .tables import Cell, PayoffTable, Profile, check_cells, check_name, check_size, profiles
from .utility import Facts

if TYPE_CHECKING:
    from pandas import DataFrame

_PAYOFFS = ("attacker_payoff", "defender_payoff")
_REQUIRED = ("attacker", "defender", *_PAYOFFS)
_OPTIONAL = ("seed", "rivals", "fault")

_Place = tuple[str, Profile, int | str]
"""Whose payoff a row gives, in which profile, at which seed."""


def read_table(path: str | Path) -> PayoffTable:
    """Open a CSV file with the columns attacker, defender, attacker_payoff and defender_payoff."""
    text = read_text(path)
    try:
        rows, separator = read_rows(text, _REQUIRED, _OPTIONAL)
        # A lone cell is a remark. Were it meant as a row, that row would be found missing.
        rows = [row for row in rows if any(row.cells[name] for name in _REQUIRED[1:])]
        if not rows:
            raise InputError("it has a header and no payoffs")
        check_cells(len(rows), len({row.cells.get("seed") for row in rows}))
        _check_percentages(rows)
        numbers = Numbers((row.cells[name] for row in rows for name in _PAYOFFS), separator)
        return _Reader(rows, numbers).table()
    except InputError as error:
        raise InputError(f"'{path}': {error}") from None


class _Reader:
    def __init__(self, rows: Sequence[Row], numbers: Numbers) -> None:
        self._numbers = numbers
        self._attackers, self._defenders = (_first_lines(rows, side) for side in _REQUIRED[:2])
        self._order = {name: place for place, name in enumerate(self._attackers)}
        self._rivals = len(_others(rows[0])) + 1
        check_size(len(self._attackers), len(self._defenders), self._rivals)
        self._rows: dict[_Place, Row] = {}
        for row in rows:
            if (first := self._rows.setdefault(self._place(row), row)) is not row:
                hint = "" if "seed" in row.cells else "; to give repeats, add a seed column"
                raise row.error(f"{self._place(row)[1]} is on line {first.line} already{hint}")

    def table(self) -> PayoffTable:
        sides = {"attackers": list(self._attackers), "defenders": list(self._defenders)}
        seeds = dict.fromkeys(seed for *_, seed in self._rows)
        wanted = product(profiles(**sides, rivals=self._rivals), seeds)
        cells = [self._cell(profile, seed, len(seeds) > 1) for profile, seed in wanted]
        return PayoffTable.parse(sides | {"rivals": self._rivals, "cells": cells})

    def _place(self, row: Row) -> _Place:
        own, others, seed = _name(row, "attacker"), _others(row), row.cells.get("seed", "")
        if len(others) + 1 != self._rivals:
            raise row.error(f"rivals should name {self._rivals - 1}, as the first row does")
        if strangers := [name for name in others if name not in self._order]:
            raise row.error(f"the rival {strangers[0]!r} is never in the attacker column")
        lineup = tuple(sorted([own, *others], key=self._order.__getitem__))
        whole = re.fullmatch(r"(-?\d{1,30})([.,]0{1,2})?", seed or "0")
        return own, Profile(lineup, _name(row, "defender")), int(whole[1]) if whole else seed

    def _cell(self, profile: Profile, seed: int | str, seeded: bool) -> Cell:
        rows = {own: self._rows.get((own, profile, seed)) for own in profile.lineup}
        for own, row in rows.items():
            if row is None:
                place = (
                    f"{own} in " * (self._rivals > 1) + f"{profile}" + f" at seed {seed}" * seeded
                )
                raise InputError(
                    f"there is no row for {place}; "
                    f"{own!r} is first on line {self._attackers[own]}, "
                    f"and {profile.defender!r} on line {self._defenders[profile.defender]}"
                )
        found = {own: row for own, row in rows.items() if row}
        first, *others = found.values()
        defender_payoff = self._number(first, "defender_payoff")
        for row in others:
            if self._number(row, "defender_payoff") != defender_payoff:
                raise row.error(
                    f"defender_payoff differs from line {first.line}, for the same play"
                )
        earned = {own: self._number(row, "attacker_payoff") for own, row in found.items()}
        cell = profile._asdict() | {"seed": seed, "fault": first.cells.get("fault") or None}
        try:
            return Cell.parse(
                cell | {"attacker_payoffs": earned, "defender_payoff": defender_payoff}
            )
        except InputError as error:
            raise first.error(error) from None

    def _number(self, row: Row, column: str) -> float:
        try:
            return self._numbers(row.cells[column])
        except InputError as error:
            raise row.error(f"{column} {error}") from None


def _name(row: Row, column: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from taking it for a formula."""
    return re.sub(r"^'(?=[-=+@])", "", row.cells.get(column, ""))


def _others(row: Row) -> list[str]:
    return [name.strip() for name in _name(row, "rivals").split("+") if name]


def _first_lines(rows: Sequence[Row], side: str) -> dict[str, int]:
    lines: dict[str, int] = {}
    for row in rows:
        if (name := _name(row, side)) not in lines:
            if not name:
                raise row.error(
                    f"{side} is empty; fill in merged cells, and remove units and totals"
                )
            try:
                check_name(name)
            except InputError as error:
                raise row.error(f"{side}: {error}") from None
            lines[name] = row.line
    return lines


def _check_percentages(rows: Sequence[Row]) -> None:
    for column in _PAYOFFS:
        if marked := next((row for row in rows if row.cells[column].endswith("%")), None):
            for row in rows:
                if re.fullmatch(r"-?([2-9]|[1-9]\d+)([.,]\d*)?", row.cells[column]):
                    raise row.error(
                        f"{column} {row.cells[column]!r} has no % sign, though line {marked.line} "
                        "has one; give every one a sign, or none"
                    )


def to_frame(table: PayoffTable) -> "DataFrame":
    """A row for each strategy of each cell's lineup, as `read_table` takes them."""
    from pandas import DataFrame

    rows = []
    for cell in table.cells:
        for own, payoff in cell.attacker_payoffs.items():
            seat, row = cell.lineup.index(own), dict[str, Any](attacker=own)
            if table.rivals > 1:
                row["rivals"] = " + ".join(cell.lineup[:seat] + cell.lineup[seat + 1 :])
            row |= {"defender": cell.defender, "attacker_payoff": payoff}
            row |= {"defender_payoff": cell.defender_payoff, "seed": cell.seed, "fault": cell.fault}
            rows.append(row)
    return DataFrame(rows)


def exports(table: PayoffTable, runs: Sequence[Facts]) -> dict[str, bytes]:
    """The payoffs, and the facts behind them with a row for each attacker of each run."""
    from pandas import DataFrame

    from ..studies.markup import to_csv

    facts = [
        {"attacker": run.profile.attack}
        | run.model_dump(exclude={"lineup", "attackers"})
        | each.model_dump()
        for run in runs
        for each in run.attackers
    ]
    return {
        "payoffs.csv": to_csv(to_frame(table)),
        "facts.csv": to_csv(DataFrame(facts)) if facts else b"",
    }
