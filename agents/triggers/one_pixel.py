import torch
from pydantic import PositiveInt
from torch import Generator

from ...learning.errors import InputError
from .base import Offset, Scene, Strength, Trigger


class OnePixel(Trigger):
    """One random pixel, made brighter (Tran et al., 2018)."""

    kind = "one-pixel"

    amplitude: Strength = 75 / 255
    """What is added to each of its channels."""
    pixels: PositiveInt = 1
    """How many pixels. The CSO paper uses 4 on TinyImageNet."""

    def __call__(self, scene: Scene, rng: Generator) -> Offset:
        _, height, width = scene.shape
        if self.pixels > height * width:
            raise InputError(f"{self.pixels} pixels do not fit images of {height}x{width}")
        chosen = torch.randperm(height * width, generator=rng) < self.pixels
        return Offset(self.amplitude * chosen.view(height, width))
