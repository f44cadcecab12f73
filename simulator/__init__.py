"""Playing a scenario out on Flower, and scoring it."""

from .audit_results import AuditResult, load_audit
from .audits import audit
from .budgets import LeastPoison, least_poison
from .metrics import Outcome
from .protocols import Outsourced, Pooled
from .repairs import RepairResult, repair
from .results import Result, load_result
from .runs import run
from .scenario import Audit, Scenario
from .studies import Case, Study, StudyResult, load_study, study

__all__ = [
    "Audit",
    "AuditResult",
    "Case",
    "LeastPoison",
    "Outcome",
    "Outsourced",
    "Pooled",
    "RepairResult",
    "Result",
    "Scenario",
    "Study",
    "StudyResult",
    "audit",
    "least_poison",
    "load_audit",
    "load_result",
    "load_study",
    "repair",
    "run",
    "study",
]
