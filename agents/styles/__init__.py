"""Styles: each agent's images have a look of their own. This is a shift, not an attack."""

from .adain import AdaIn
from .base import Look, Style
from .colour_shift import ColourShift

__all__ = ["AdaIn", "ColourShift", "Look", "Style"]
