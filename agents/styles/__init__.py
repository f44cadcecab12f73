"""Styles: each agent's images have a look of their own. This is a shift, not an attack."""

from .base import Look, Style
from .colour_shift import ColourShift

__all__ = ["ColourShift", "Look", "Style"]
