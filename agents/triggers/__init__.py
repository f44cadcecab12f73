"""Triggers. They change pixels and know nothing of labels."""

from .badnet import BadNet, RandomBadNet
from .base import Offset, Overlay, Scene, Stamp, Trigger
from .blend import FullBlend
from .sig import Sig

__all__ = [
    "BadNet",
    "FullBlend",
    "Offset",
    "Overlay",
    "RandomBadNet",
    "Scene",
    "Sig",
    "Stamp",
    "Trigger",
]
