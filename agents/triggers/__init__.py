"""Triggers. They change pixels and know nothing of labels."""

from .adaptive import AdaptiveBlend, AdaptiveBlend2
from .badnet import BadNet, RandomBadNet
from .base import Offset, Overlay, Scene, Stamp, Trigger, Usual
from .blend import Blend, FullBlend
from .bpp import Bpp
from .chessboard import Chessboard
from .four_bars import FourBars
from .input_aware import InputAware
from .label_consistent import LabelConsistent
from .mtba import Mtba
from .narcissus import Narcissus
from .one_pixel import OnePixel
from .refool import Refool
from .sig import Sig
from .wanet import WaNet

__all__ = [
    "AdaptiveBlend",
    "AdaptiveBlend2",
    "BadNet",
    "Blend",
    "Bpp",
    "Chessboard",
    "FourBars",
    "FullBlend",
    "InputAware",
    "LabelConsistent",
    "Mtba",
    "Narcissus",
    "Offset",
    "OnePixel",
    "Overlay",
    "RandomBadNet",
    "Refool",
    "Scene",
    "Sig",
    "Stamp",
    "Trigger",
    "Usual",
    "WaNet",
]
