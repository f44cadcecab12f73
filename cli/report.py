from pathlib import Path
from typing import Annotated

from typer import Argument

from .options import Open
from .terminal import announce


def report(
    folder: Annotated[Path, Argument(help="A run's folder.")], open_page: Open = False
) -> None:
    """Draw a stored result's report again."""
    from .. import reports, simulator

    announce(reports.write(simulator.load_result(folder)), open_page=open_page)
