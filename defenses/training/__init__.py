"""Defenses that train on the pooled contributions."""

from .activation_clustering import ActivationClustering
from .agent_indexing import AgentIndexing
from .agent_subspace import AgentSubspace
from .base import Defense, NoDefense, Pool, Train
from .cross_vetting import CrossVetting
from .cutmix import CutMix
from .deep_ensemble import DeepEnsemble
from .defended import Blend, Defended
from .fge import Fge
from .inoculation import Inoculation
from .self_poisoning import AdversarialTraining, AgentAugmentation
from .spectral_signatures import SpectralSignatures

__all__ = [
    "ActivationClustering",
    "AdversarialTraining",
    "AgentAugmentation",
    "AgentIndexing",
    "AgentSubspace",
    "Blend",
    "CrossVetting",
    "CutMix",
    "DeepEnsemble",
    "Defended",
    "Defense",
    "Fge",
    "Inoculation",
    "NoDefense",
    "Pool",
    "SpectralSignatures",
    "Train",
]
