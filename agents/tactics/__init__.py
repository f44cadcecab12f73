"""Tactics: how an attacker gets its trigger into the model."""

from .base import Commission, Forgery, PoisonedData, Tactic, Turn
from .bypass import Bypass
from .co_training import CoTraining
from .drupe import Drupe
from .every_batch import EveryBatch
from .updates import Dba, ModelReplacement, Neurotoxin, NormBounded, UpdateAttack

__all__ = [
    "Bypass",
    "CoTraining",
    "Commission",
    "Dba",
    "Drupe",
    "EveryBatch",
    "Forgery",
    "ModelReplacement",
    "Neurotoxin",
    "NormBounded",
    "PoisonedData",
    "Tactic",
    "Turn",
    "UpdateAttack",
]
