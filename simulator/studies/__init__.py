"""A grid of runs: planned, run side by side, resumed, and summed up."""

from .axes import Case
from .definition import Layout, Study
from .previews import Preview, preview
from .results import StudyResult, is_study, load_study
from .running import study

__all__ = [
    "Case",
    "Layout",
    "Preview",
    "Study",
    "StudyResult",
    "is_study",
    "load_study",
    "preview",
    "study",
]
