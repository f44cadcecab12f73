from pathlib import Path
from typing import Annotated

from typer import Argument

from .options import Open
from .terminal import announce


def report(
    folder: Annotated[Path, Argument(help="The folder of a run, a study or an audit.")],
    open_page: Open = False,
) -> None:
    """Draw a stored result's report again."""
    from .. import reports, simulator
    from ..simulator.audit_results import is_audit
    from ..simulator.studies import is_study

    if is_study(folder):
        result = simulator.load_study(folder).store()
    else:
        result = (simulator.load_audit if is_audit(folder) else simulator.load_result)(folder)
    announce(reports.write(result), open_page=open_page)
