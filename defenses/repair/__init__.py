"""Repairs, which take a backdoor out of a finished model."""

from .activation_clipping import ActivationClipping
from .base import Patient, Repair
from .unlearning import Unlearning

__all__ = ["ActivationClipping", "Patient", "Repair", "Unlearning"]
