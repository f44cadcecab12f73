"""Defenses that train on the pooled contributions."""

from .agent_indexing import AgentIndexing
from .agent_subspace import AgentSubspace
from .base import Defense, NoDefense, Pool, Train
from .cutmix import CutMix
from .defended import Blend, Defended

__all__ = [
    "AgentIndexing",
    "AgentSubspace",
    "Blend",
    "CutMix",
    "Defended",
    "Defense",
    "NoDefense",
    "Pool",
    "Train",
]
