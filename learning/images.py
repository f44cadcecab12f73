"""Labelled images. Pixels are uint8 [N, H, W, C] at rest and floats [N, C, H, W] in flight."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .packing import Array
from .settings import Settings


class Shape(NamedTuple):
    channels: int
    height: int
    width: int


class Images(Settings):
    pixels: Array
    """uint8, [N, H, W, C]."""
    labels: Array
    """int64, [N]."""

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        """The rows picked by a slice, indices or a mask."""
        return type(self)(pixels=take(self.pixels, rows), labels=self.labels[rows])

    @property
    def shape(self) -> Shape:
        _, height, width, channels = self.pixels.shape
        return Shape(channels, height, width)

    @classmethod
    def join(cls, parts: Iterable[Self]) -> Self:
        pixels, labels = zip(*((part.pixels, part.labels) for part in parts), strict=True)
        return cls(pixels=torch.cat(pixels), labels=torch.cat(labels))


def take(pixels: Tensor, rows: Tensor | slice) -> Tensor:
    """`pixels[rows]`, copying whole images where plain indexing would copy byte by byte."""
    if isinstance(rows, slice):
        return pixels[rows]
    return pixels.index_select(0, indices(rows).to(pixels.device))


def indices(rows: Tensor) -> Tensor:
    """Rows as indices, whether they are given so or as a mask."""
    return rows.nonzero()[:, 0] if rows.dtype == torch.bool else rows


def to_float(pixels: Tensor) -> Tensor:
    """Stored pixels as [N, C, H, W] in [0, 1]. The memory stays channels-last."""
    return pixels.permute(0, 3, 1, 2).float().div_(255)


def to_pixels(images: Tensor) -> Tensor:
    """The inverse of `to_float`, clipping and rounding to 8 bits."""
    return images.mul(255).round_().clamp_(0, 255).byte().permute(0, 2, 3, 1).contiguous()


def rank_in_class(labels: Tensor) -> Tensor:
    """For each row, the number of earlier rows with the same label."""
    ordered, order = labels.sort(stable=True)
    ranks = torch.arange(len(labels), device=labels.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(ranks).scatter_(0, order, ranks)
