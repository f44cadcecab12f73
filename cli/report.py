from pathlib import Path
from typing import Annotated

from typer import Argument

from .options import Open
from .terminal import announce


def report(
    folder: Annotated[Path, Argument(help="A run's or a study's folder.")], open_page: Open = False
) -> None:
    """Draw a stored result's report again."""
    from .. import reports, simulator
    from ..reports import study_page
    from ..simulator.studies import is_study

    if is_study(folder):
        page = study_page.write(simulator.load_study(folder).store())
    else:
        page = reports.write(simulator.load_result(folder))
    announce(page, open_page=open_page)
