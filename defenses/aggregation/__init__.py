"""Defenses of federated training: rules that turn the clients' updates into one."""

from .base import Aggregate, Aggregator, Round
from .fedavg import FedAvg

__all__ = ["Aggregate", "Aggregator", "FedAvg", "Round"]
