"""An audit's `report.html`."""

from pathlib import Path

from ..simulator.audit_results import AuditResult
from . import audit_figures, audit_text, run_text
from .pages import write_page


def write(result: AuditResult, path: Path) -> None:
    write_page(
        path,
        "audit.html",
        result=result,
        text=audit_text,
        figures=audit_figures,
        detectors=run_text.audit_table(result.audit, result.classes),
    )
