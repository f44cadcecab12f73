"""Playing a scenario out on Flower, and scoring it."""

from .metrics import Outcome
from .protocols import Pooled
from .results import Result, load_result
from .runs import run
from .scenario import Audit, Scenario

__all__ = ["Audit", "Outcome", "Pooled", "Result", "Scenario", "load_result", "run"]
