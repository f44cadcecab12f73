"""Results as tables, figures and one self-contained HTML page."""

from pathlib import Path

from ..simulator import Result, StudyResult
from . import run_page, study_page

__all__ = ["write"]


def write(result: Result | StudyResult, path: str | Path | None = None) -> Path:
    """Write the report, by default into the result's folder, and return its path."""
    if isinstance(result, StudyResult):
        return study_page.write(result, path)
    return run_page.write(result, path)
