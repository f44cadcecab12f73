"""Tactics: how an attacker gets its trigger into the model."""

from .base import Commission, Forgery, PoisonedData, Tactic, Turn
from .bypass import Bypass
from .co_training import CoTraining
from .drupe import Drupe
from .every_batch import EveryBatch

__all__ = [
    "Bypass",
    "CoTraining",
    "Commission",
    "Drupe",
    "EveryBatch",
    "Forgery",
    "PoisonedData",
    "Tactic",
    "Turn",
]
