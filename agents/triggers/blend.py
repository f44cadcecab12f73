"""Triggers that let the image show through."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Generator

from .base import Overlay, Scene, Trigger


class FullBlend(Trigger):
    """A faint random pattern over the whole image (Chen et al., 2017)."""

    kind = "full-blend"

    alpha: Annotated[float, Field(gt=0, le=1)] = 0.2
    """The pattern's opacity."""

    def __call__(self, scene: Scene, rng: Generator) -> Overlay:
        return Overlay(torch.tensor(self.alpha), torch.rand(scene.shape, generator=rng))
