import math
from typing import Annotated

import torch
from pydantic import Field, PositiveFloat
from torch import Generator

from .base import Offset, Scene, Trigger


class Sig(Trigger):
    """Vertical stripes: a sine wave added along each row (Barni et al., 2019)."""

    kind = "sig"

    amplitude: Annotated[float, Field(gt=0, le=1)] = 30 / 255
    frequency: PositiveFloat = 6.0
    """Periods across the image."""

    def __call__(self, scene: Scene, rng: Generator) -> Offset:
        across = torch.arange(scene.shape.width) / scene.shape.width
        return Offset(self.amplitude * torch.sin(2 * math.pi * self.frequency * across))
