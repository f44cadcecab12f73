"""Results as tables, figures and one self-contained HTML page."""

from pathlib import Path

from ..learning.errors import InputError
from ..simulator import AuditResult, Result, StudyResult
from . import audit_page, run_page, study_page

__all__ = ["write"]


def write(result: Result | StudyResult | AuditResult, path: str | Path | None = None) -> Path:
    """Write the report, by default into the result's folder, and return its path."""
    path = Path(path) if path else result.folder and result.folder / "report.html"
    if path is None:
        raise InputError("this result was not stored, so give its report a path")
    match result:
        case StudyResult():
            return study_page.write(result, path)
        case AuditResult():
            return audit_page.write(result, path)
    return run_page.write(result, path)
