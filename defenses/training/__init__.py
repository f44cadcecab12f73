"""Defenses that train on the pooled contributions."""

from .activation_clustering import ActivationClustering
from .agent_indexing import AgentIndexing
from .agent_subspace import AgentSubspace
from .base import Defense, NoDefense, Pool, Train
from .cutmix import CutMix
from .deep_ensemble import DeepEnsemble
from .defended import Blend, Defended
from .fge import Fge
from .self_poisoning import AdversarialTraining, AgentAugmentation
from .spectral_signatures import SpectralSignatures

__all__ = [
    "ActivationClustering",
    "AdversarialTraining",
    "AgentAugmentation",
    "AgentIndexing",
    "AgentSubspace",
    "Blend",
    "CutMix",
    "DeepEnsemble",
    "Defended",
    "Defense",
    "Fge",
    "NoDefense",
    "Pool",
    "SpectralSignatures",
    "Train",
]
