"""Bringing images to the size that a model takes, as torchvision's transforms would."""

from typing import TYPE_CHECKING, Literal, Self

import numpy as np
import torch
from pydantic import PositiveInt, model_validator

from .. import limits
from ..errors import InputError
from ..images import Images
from ..seeds import generator
from ..settings import Settings
from .dataset import Dataset, Quota, per_class

if TYPE_CHECKING:
    from PIL.Image import Image

Sides = tuple[PositiveInt, PositiveInt]
"""Height and width."""


class Framing(Settings):
    size: PositiveInt | Sides | None = None
    """Resize to this. Before a crop, one number is the shorter side; otherwise it is both."""
    crop: PositiveInt | None = None
    """Then keep a square of this side from the centre."""
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear"
    enlarge: bool = True
    """If false, a source whose images are no larger than the result is left as it is."""

    @model_validator(mode="after")
    def _check_crop(self) -> Self:
        if self.size and self.crop and self.crop > np.min(self.size):
            raise InputError(f"a crop of {self.crop} does not fit in a size of {self.size}")
        return self

    @property
    def result(self) -> Sides | None:
        """The size that every image ends in; None if each keeps its own."""
        side = self.crop or self.size
        return (side, side) if isinstance(side, int) else side

    def settle(self, usual: Sides, count: int, channels: int) -> "Framing":
        """The framing for `count` images, mostly of the `usual` size. It has a `result`."""
        keeps = not self.result or (not self.enlarge and max(usual) <= min(self.result))
        settled = Framing(size=usual) if keeps else self
        height, width = settled.result or usual
        try:
            limits.check_limit(max(height, width), limits.IMAGE_SIDE, "pixels a side")
            what = f"{count:,} images of {height}x{width}"
            limits.check_bytes(count * height * width * channels, limits.ARRAY_BYTES, what)
        except InputError as error:
            raise InputError(f"{error}; give a smaller size") from None
        return settled

    def __call__(self, image: "Image") -> np.ndarray:
        """The image's pixels, [H, W, C]."""
        from PIL.Image import Resampling

        if isinstance(self.size, tuple):
            height, width = self.size
        elif self.size and self.crop:
            width, height = (self.size * side // min(image.size) for side in image.size)
        else:
            width, height = (self.size, self.size) if self.size else image.size
        limits.check_limit(height * width, limits.IMAGE_PIXELS, "pixels, before the crop,")
        image = image.resize((width, height), Resampling[self.interpolation.upper()])
        if self.crop:
            if self.crop > min(height, width):
                raise InputError(f"a crop of {self.crop} does not fit in {height}x{width} pixels")
            left, top = (round((side - self.crop) / 2) for side in image.size)
            image = image.crop((left, top, left + self.crop, top + self.crop))
        return np.atleast_3d(np.asarray(image))

    def dataset(self, whole: Dataset, quota: Quota | None = None) -> Dataset:
        """A dataset in memory as framed, with a quota of each class in each split."""
        splits = [whole.train, whole.test]
        if quota:
            most = quota(len(whole.classes))
            splits = [per_class(split, most, generator(0, "sample")) for split in splits]
        channels, height, width = whole.shape
        framing = self.settle((height, width), sum(map(len, splits)), channels)
        if framing.crop or framing.result != (height, width):
            splits = [framing._images(split) for split in splits]
        return Dataset(splits[0], splits[1], whole.classes, framing)

    def _images(self, images: Images) -> Images:
        from PIL.Image import fromarray

        assert self.result is not None
        framed = np.empty((len(images), *self.result, images.shape.channels), np.uint8)
        for row, pixels in enumerate(images.pixels.numpy()):
            # A plane at a time, since Pillow knows only a few numbers of channels.
            planes = pixels.transpose(2, 0, 1)
            framed[row] = np.dstack([self(fromarray(plane)) for plane in planes])
        return images.replace(pixels=torch.from_numpy(framed))

    def __str__(self) -> str:
        steps = []
        if isinstance(self.size, int) and self.crop:
            steps.append(f"shorter side to {self.size} ({self.interpolation})")
        elif self.size:
            steps.append("{}x{} pixels".format(*np.broadcast_to(self.size, 2)))
        if self.crop:
            steps.append(f"centre crop of {self.crop}x{self.crop}")
        return ", ".join(steps)
