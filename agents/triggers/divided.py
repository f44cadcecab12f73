"""Any stamp, cut into disjoint parts for colluders."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from ...learning.errors import InputError
from ...learning.images import Shape
from ...learning.seeds import generator
from .base import Stamp, stamp_pixels

_PROBES = 16


@dataclass(frozen=True)
class Part(Stamp):
    """What a stamp does within a region, [H, W]."""

    whole: Stamp
    region: Tensor
    device: torch.device = Stamp.device

    def __call__(self, images: Tensor, rng: Generator) -> Tensor:
        return self._within(self.whole, images, rng)

    def poison(self, images: Tensor, rng: Generator) -> Tensor:
        return self._within(self.whole.poison, images, rng)

    def cover(self, images: Tensor, rng: Generator) -> Tensor:
        return self._within(self.whole.cover, images, rng)

    def decoy(self, images: Tensor, rng: Generator) -> Tensor:
        return self._within(self.whole.decoy, images, rng)

    def _within(
        self, mark: Callable[[Tensor, Generator], Tensor], images: Tensor, rng: Generator
    ) -> Tensor:
        return torch.where(self.region.to(images.device), mark(images, rng), images)


class Divided(Part):
    """Trains on its part, and shows the finished model the whole."""

    def __call__(self, images: Tensor, rng: Generator) -> Tensor:
        return self.whole(images, rng)

    @property
    def parts(self) -> Mapping[str, Stamp]:
        return {**self.whole.parts, "own part": Part(self.whole, self.region, self.device)}


def divide(stamp: Stamp, shape: Shape, parts: int, own: int) -> Divided:
    """Cut the image, in reading order, into regions with equally many of the stamp's pixels."""
    # Fixed noise, so that colluders with different images find the same regions.
    size = (_PROBES, shape.height, shape.width, shape.channels)
    probes = torch.randint(256, size, generator=generator(0, "probes"), dtype=torch.uint8)
    stamped = stamp_pixels(stamp, probes, generator(0, "probes", device=stamp.device))
    touched = (stamped != probes).any(3).any(0).flatten()
    if (pixels := int(touched.sum())) < parts:
        raise InputError(
            f"the trigger changes {pixels} of the pixels, too few to cut into {parts} parts; "
            "enlarge it or lower tactic.parts"
        )
    part_of = (touched.cumsum(0) - 1).clamp(min=0) * parts // pixels
    return Divided(stamp, (part_of == own).view(shape[1:]), stamp.device)
