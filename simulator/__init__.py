"""Playing a scenario out on Flower, and scoring it."""

from .metrics import Outcome
from .protocols import Pooled
from .results import Result, load_result
from .runs import run
from .scenario import Audit, Scenario
from .studies import Case, Study, StudyResult, load_study, study

__all__ = [
    "Audit",
    "Case",
    "Outcome",
    "Pooled",
    "Result",
    "Scenario",
    "Study",
    "StudyResult",
    "load_result",
    "load_study",
    "run",
    "study",
]
