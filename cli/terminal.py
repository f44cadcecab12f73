"""Printing results. Text from users is never read as markup."""

import json
import sys
import webbrowser
from contextlib import AbstractContextManager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..learning.settings import Settings
    from ..reports.tables import Table


def show(*parts: "str | Table") -> None:
    """Print sentences and tables, with a blank line between them. Empty tables are skipped."""
    from rich import box, console, table

    # A pipe has no width, and a cut table would lose digits.
    width = None if sys.stdout.isatty() else 200
    screen = console.Console(markup=False, highlight=False, emoji=False, width=width)
    for part in parts:
        if isinstance(part, str):
            screen.print(f"\n{part}")
        elif part.rows:
            drawn = table.Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1))
            for index, header in enumerate(part.headers):
                if part.is_numeric(index):  # its header wraps, which leaves the room to the text
                    words = [*header.split(), *(row[index] for row in part.rows)]
                    drawn.add_column(header, justify="right", width=max(map(len, words)))
                else:
                    drawn.add_column(header, overflow="fold")
            for row in part.rows:
                drawn.add_row(*row)
            screen.line()
            screen.print(drawn)


def show_json(result: "Settings", folder: Path | None) -> None:
    """Print a result as it is stored, with where it is stored."""
    from ..learning.packing import pack

    print(json.dumps(json.loads(pack(result)[0]) | {"folder": str(folder)}, indent=2))


def stdout_reserved() -> AbstractContextManager[object]:
    """Send whatever a user's method prints to stderr, so that stdout holds only the answer."""
    return redirect_stdout(sys.stderr)


def announce(page: Path, *, open_page: bool) -> None:
    """Say where a report is, and open it if asked."""
    tell(f"\nReport: {page}")
    if open_page:
        webbrowser.open(page.resolve().as_uri())


def tell(line: str) -> None:
    """A line of progress."""
    print(line, file=sys.stderr, flush=True)
