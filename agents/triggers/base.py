"""A trigger is a family of marks; a stamp is the one that an attacker draws from it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from ...learning.images import Images, Shape, to_pixels
from ...learning.inference import batches
from ...learning.methods import Method


@dataclass(frozen=True)
class Scene:
    """What an attacker has to work with."""

    share: Images
    """Its own images, still clean."""
    classes: int
    target: int | None
    """None if it has several."""

    @property
    def shape(self) -> Shape:
        return self.share.shape


class Stamp(ABC):
    """Marks images [N, C, H, W] in [0, 1], leaving its input unchanged. Callers clip the output."""

    @abstractmethod
    def __call__(self, images: Tensor, rng: Generator) -> Tensor:
        """The images as the attacker sends them to the finished model."""

    def poison(self, images: Tensor, rng: Generator) -> Tensor:
        """The images as it contributes them under the target's label."""
        return self(images, rng)

    def cover(self, images: Tensor, rng: Generator) -> Tensor:
        """The images as it contributes them under their own labels."""
        return self.poison(images, rng)


class Trigger(Method):
    role = "trigger"

    @abstractmethod
    def __call__(self, scene: Scene, rng: Generator) -> Stamp:
        """Draw one attacker's stamp."""


@dataclass(frozen=True)
class Overlay(Stamp):
    """Shows `pattern` with the opacity `mask`. Both broadcast to [C, H, W]."""

    mask: Tensor
    pattern: Tensor

    def __call__(self, images: Tensor, rng: Generator) -> Tensor:
        return torch.lerp(images, _like(self.pattern, images), _like(self.mask, images))


@dataclass(frozen=True)
class Offset(Stamp):
    """Adds `change`, which broadcasts to [C, H, W]."""

    change: Tensor

    def __call__(self, images: Tensor, rng: Generator) -> Tensor:
        return images + _like(self.change, images)


def stamp_pixels(
    mark: Callable[[Tensor, Generator], Tensor], pixels: Tensor, rng: Generator
) -> Tensor:
    """Stored pixels with a stamp on them, clipped and rounded to 8 bits as any image file is."""
    if not len(pixels):
        return pixels
    return torch.cat([to_pixels(mark(batch, rng)) for batch in batches(pixels, rng.device)])


def _like(values: Tensor, images: Tensor) -> Tensor:
    """One image's worth of values, laid out as the images are so that the arithmetic vectorises."""
    return torch.empty_like(images[:1]).copy_(values)
