"""Results as tables, figures and one self-contained HTML page."""

from .run_page import write

__all__ = ["write"]
