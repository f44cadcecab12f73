import math

import torch
from pydantic import PositiveFloat
from torch import Generator

from ...learning.errors import InputError
from .base import Offset, Scene, Strength, Trigger


class Sig(Trigger):
    """Vertical stripes: a sine wave added along each row (Barni et al., 2019)."""

    kind = "sig"

    amplitude: Strength = 30 / 255
    """The most that the stripes move a pixel."""
    frequency: PositiveFloat = 6.0
    """Periods across the image."""

    def __call__(self, scene: Scene, rng: Generator) -> Offset:
        across = torch.arange(scene.shape.width) / scene.shape.width
        wave = torch.sin(2 * math.pi * self.frequency * across)
        if wave.abs().max() < 1e-3:
            raise InputError(
                f"a wave of frequency {self.frequency:g} is zero at each of {len(wave)} columns"
            )
        return Offset(self.amplitude * wave)
