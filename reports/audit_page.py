"""An audit's `report.html`."""

from pathlib import Path

from ..simulator.audit_results import AuditResult
from . import audit_text, run_figures, run_text
from .pages import write_page


def write(result: AuditResult, path: Path) -> Path:
    return write_page(
        path,
        "audit.html",
        result=result,
        text=audit_text,
        figures=run_figures,
        detectors=run_text.audit_table(result.audit, result.classes),
    )
