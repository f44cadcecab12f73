"""Defenses of federated training: rules that turn the clients' updates into one."""

from .base import Aggregate, Aggregator, Round
from .clipping import ClipNoise, Flame
from .fedavg import FedAvg
from .fltrust import FlTrust
from .foolsgold import FoolsGold
from .geometric_median import GeometricMedian
from .krum import Bulyan, Krum, MultiKrum
from .robust_lr import RobustLr
from .trimming import Median, TrimmedMean

__all__ = [
    "Aggregate",
    "Aggregator",
    "Bulyan",
    "ClipNoise",
    "FedAvg",
    "FlTrust",
    "Flame",
    "FoolsGold",
    "GeometricMedian",
    "Krum",
    "Median",
    "MultiKrum",
    "RobustLr",
    "Round",
    "TrimmedMean",
]
