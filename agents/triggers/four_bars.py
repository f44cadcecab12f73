import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Generator

from ...learning.errors import InputError
from .base import Overlay, Scene, Trigger


class FourBars(Trigger):
    """Two rows of two white bars in the top left corner: DBA's trigger (Xie et al., 2020)."""

    kind = "four-bars"

    length: PositiveInt = 6
    """Of each bar, which is one pixel high."""
    gap: NonNegativeInt = 3
    """Pixels between the bars, across and down."""

    def __call__(self, scene: Scene, rng: Generator) -> Overlay:
        _, height, width = scene.shape
        lower, right = self.gap + 1, self.length + self.gap
        if lower >= height or right + self.length > width:
            raise InputError(
                f"bars of length {self.length} with a gap of {self.gap} "
                f"do not fit images of {height}x{width}"
            )
        mask = torch.zeros(height, width)
        for left in (0, right):
            mask[[0, lower], left : left + self.length] = 1
        return Overlay(mask, torch.ones(()))
