"""The one training loop, and the data that describes a job for it."""

from .jobs import Batch, Epoch, Job, LossTerm, Schedule, Trained, Transform
from .loop import Watcher, train
from .recipes import Training

__all__ = [
    "Batch",
    "Epoch",
    "Job",
    "LossTerm",
    "Schedule",
    "Trained",
    "Training",
    "Transform",
    "Watcher",
    "train",
]
