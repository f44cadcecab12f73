"""A run's `report.html`."""

from pathlib import Path

import tomli_w

from ..simulator.results import Result
from . import run_figures, run_text
from .pages import write_page
from .tables import Table


def write(result: Result, path: Path) -> Path:
    details = result.defense.details
    return write_page(
        path,
        "run.html",
        result=result,
        text=run_text,
        figures=run_figures,
        planted=result.planted,
        details=Table(
            ["Record", "Value"],
            [[key.replace("_", " "), _brief(value)] for key, value in details.items()],
        ),
        scenario=tomli_w.dumps(result.scenario),
    )


def _brief(value: object) -> str:
    match value:
        case float():
            return f"{value:.3g}"
        case list():
            return "; ".join(map(_brief, value[:12])) + f"; … ({len(value)} in all)" * (
                len(value) > 12
            )
        case dict():
            return ", ".join(f"{key} {_brief(item)}" for key, item in value.items())
    return str(value)
