"""A style is a family of looks; a look is the one that an agent gets from it."""

from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Generator, Tensor

from ...learning.images import Images
from ...learning.methods import Method

Look = Callable[[Tensor], Tensor]
"""Restyles stored pixels (uint8, [N, H, W, C], on the CPU), leaving its input unchanged."""


class Style(Method):
    role = "style"

    @abstractmethod
    def __call__(
        self, images: Images, agents: int, rng: Generator, device: torch.device
    ) -> list[Look]:
        """A look for each agent, the defender first. `images` are all the training images."""


class Moments(NamedTuple):
    """Of each map's channels over space, as [N, C, 1, 1]."""

    mean: Tensor
    std: Tensor

    @classmethod
    def of(cls, maps: Tensor) -> Self:
        mean = maps.mean((2, 3), keepdim=True)
        squares = (maps - mean).square().sum((2, 3), keepdim=True)
        return cls(mean, (squares / max(1, maps.shape[2] * maps.shape[3] - 1) + 1e-5).sqrt())

    def impose(self, maps: Tensor, alpha: float = 1.0) -> Tensor:
        """Adaptive instance normalisation: the maps, moved `alpha` of the way to these moments."""
        own = self.of(maps)
        return maps.lerp((maps - own.mean) * (self.std / own.std) + self.mean, alpha)
