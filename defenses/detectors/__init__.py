"""Detectors, which look for a backdoor in a finished model."""

from .auditing import Audited
from .base import Case, Detector, Evidence, Finding
from .mmbd import Mmbd, MmbdCso

__all__ = ["Audited", "Case", "Detector", "Evidence", "Finding", "Mmbd", "MmbdCso"]
