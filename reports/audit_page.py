"""An audit's `report.html`."""

from pathlib import Path

from ..learning.errors import InputError
from ..simulator.audit_results import AuditResult
from . import audit_text, run_figures, run_text
from .pages import write_page


def write(result: AuditResult, path: str | Path | None = None) -> Path:
    """Write the report, by default into the audit's folder, and return its path."""
    path = path or (result.folder and result.folder / "report.html")
    if path is None:
        raise InputError("this audit has no folder, so give the report a path")
    return write_page(
        Path(path),
        "audit.html",
        result=result,
        text=audit_text,
        figures=run_figures,
        detectors=run_text.audit_table(result.audit, result.classes),
    )
