import torch
from torch import Generator

from .base import Offset, Scene, Strength, Trigger


class Chessboard(Trigger):
    """Every other pixel, made slightly brighter (Xiang et al., 2022)."""

    kind = "chessboard"

    amplitude: Strength = 3 / 255
    """What is added to those pixels."""

    def __call__(self, scene: Scene, rng: Generator) -> Offset:
        _, height, width = scene.shape
        return Offset(
            self.amplitude * ((torch.arange(height)[:, None] + torch.arange(width) + 1) % 2)
        )
