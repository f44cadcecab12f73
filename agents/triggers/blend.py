"""Triggers that let the image show through."""

import torch
from torch import Generator

from .badnet import BadNet
from .base import Overlay, Scene, Strength, Trigger


class Blend(BadNet):
    """A faint square of random colours: the CSO paper's blend."""

    kind = "blend"

    alpha: Strength = 0.2
    """The square's opacity."""

    def __call__(self, scene: Scene, rng: Generator) -> Overlay:
        opaque = super().__call__(scene, rng)
        return Overlay(self.alpha * opaque.mask, opaque.pattern)


class FullBlend(Trigger):
    """A faint random pattern over the whole image (Chen et al., 2017)."""

    kind = "full-blend"

    alpha: Strength = 0.2
    """The pattern's opacity."""

    def __call__(self, scene: Scene, rng: Generator) -> Overlay:
        return Overlay(torch.tensor(self.alpha), torch.rand(scene.shape, generator=rng))
