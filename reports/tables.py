"""Tables of text, which the terminal and the pages each draw in their own way."""

import re
from collections.abc import Sequence
from typing import NamedTuple

MISSING = "-"
_NUMBER = re.compile(r"-( [†‡*]+)?|(≥ )?[-+]?[\d.,–]+( ?(%|s)|e[-+]\d+)?( [±(].*|[ †‡*]+)?")


class Table(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]

    def is_numeric(self, column: int) -> bool:
        return all(_NUMBER.fullmatch(row[column]) for row in self.rows if row[column])

    def without_empty_columns(self) -> "Table":
        kept = [
            index
            for index in range(len(self.headers))
            if any(row[index] not in ("", MISSING) for row in self.rows)
        ]
        return Table([self.headers[i] for i in kept], [[row[i] for i in kept] for row in self.rows])


class Tile(NamedTuple):
    """One of the few figures at the top of a page."""

    title: str
    value: str
    note: str = ""


def percent(rate: float | None) -> str:
    return MISSING if rate is None else f"{rate:.1%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(items: Sequence[str], most: int = 12, last: str = " and ") -> str:
    """Such as "a, b and c", or past `most`, "a, b and 7 more"."""
    if len(items) > most:
        return f"{', '.join(items[:most])} and {len(items) - most:,} more"
    return last.join(filter(None, (", ".join(items[:-1]), *items[-1:])))
