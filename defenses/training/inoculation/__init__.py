"""Inoculation: find fixed triggers in the contributions, and teach the model to ignore them."""

from .defense import Inoculation

__all__ = ["Inoculation"]
