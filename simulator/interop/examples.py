"""A user's labelled images, in whatever form their client holds them, as pixels and back."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...learning.errors import InputError
from ...learning.images import Images

Channels = float | Sequence[float]

_IMAGE_KEYS, _LABEL_KEYS = ("img", "image", "pixel_values", "x"), ("label", "labels", "y")
_REREAD = 8
_SLACK = 0.5
"""How far outside [0, 255] rounding may leave a pixel."""


class Examples:
    """A pair of arrays, or a dataset of `(image, label)` or of dicts. The source is never changed.

    An image is a PIL image, or an array or tensor with or without an axis of 1 or 3 channels:
    integers up to 255, or floats in [0, 1] before they were normalised by `mean` and `std`.
    """

    def __init__(self, data: Any, mean: Channels = 0.0, std: Channels = 1.0) -> None:
        if is_pair(data):
            if len(data[0]) != len(data[1]):
                raise InputError(f"there are {len(data[0])} images but {len(data[1])} labels")
            data = torch.utils.data.StackDataset(*data)
        if not hasattr(data, "__getitem__") or not len(data):
            raise InputError("give a dataset that can be indexed, or (images, labels); not empty")
        self.items, first = data, data[0]
        self._image, self._label = 0, 1
        if isinstance(first, Mapping):
            self._image, self._label = _key(first, _IMAGE_KEYS), _key(first, _LABEL_KEYS)
        elif not isinstance(first, Sequence) or len(first) < 2:
            raise InputError("each item of the dataset should be (image, label), or a dict")
        self._example = first[self._image]
        self._sample = _tensor(self._example)
        self._channels_first = _has_channels_first(self._sample.shape)
        self._scale, self._shift = torch.tensor(1.0), torch.tensor(0.0)
        if self._sample.is_floating_point():
            self._scale, self._shift = (255 * torch.as_tensor(each) for each in (std, mean))

    def read(self) -> Images:
        pixels, labels = [], []
        for row in range(len(self.items)):
            item = self.items[row]
            pixels.append(self._pixels(item[self._image]))
            labels.append(_class_of(item[self._label]))
        for row in range(min(_REREAD, len(pixels))):
            if not torch.equal(pixels[row], self._pixels(self.items[row][self._image])):
                raise InputError(
                    "the dataset augments its images at random, and a trigger must come first; "
                    "give the plain dataset, and the augmentation as `transform`"
                )
        return Images(pixels=torch.stack(pixels), labels=torch.tensor(labels))

    def image_of(self, item: Any) -> Any:
        return item[self._image]

    def image(self, pixels: Tensor) -> Any:
        """One image's pixels in the form of the user's own."""
        values = (pixels - self._shift) / self._scale
        values = values.permute(2, 0, 1) if self._channels_first else values
        values = values.reshape(self._sample.shape).to(self._sample.dtype).contiguous()
        if isinstance(self._example, Tensor):
            return values.to(self._example.device)
        is_picture = isinstance(self._example, Image.Image)
        return Image.fromarray(values.numpy()) if is_picture else values.numpy()

    def changed(self, item: Any, image: Any, label: int | None = None) -> Any:
        """A copy of an item with another image, and perhaps label."""
        fields: Any = dict(item) if isinstance(item, Mapping) else list(item)
        fields[self._image], old = image, item[self._label]
        if label is not None:
            fields[self._label] = old - _class_of(old) + label  # keeps its type and shape
        return fields if isinstance(item, Mapping) else tuple(fields)

    def _pixels(self, image: Any) -> Tensor:
        values = _tensor(image)
        if values.shape != self._sample.shape:
            sizes = f"{tuple(self._sample.shape)} and {tuple(values.shape)}"
            raise InputError(f"the images should have one shape, not {sizes}")
        values = values.permute(1, 2, 0) if self._channels_first else torch.atleast_3d(values)
        if {self._scale.numel(), self._shift.numel()} - {1, values.shape[2]}:
            raise InputError(f"mean and std should have 1 or {values.shape[2]} values")
        values = values * self._scale + self._shift
        if not -_SLACK <= values.min() <= values.max() <= 255 + _SLACK:
            raise InputError(
                "the images should be integers up to 255 or floats in [0, 1]; "
                "if they are normalised, give the `mean` and `std` that were used"
            )
        return values.round().clamp(0, 255).byte()


def is_pair(data: Any) -> bool:
    is_two = isinstance(data, tuple | list) and len(data) == 2
    return is_two and isinstance(data[0], np.ndarray | Tensor)


def _tensor(image: Any) -> Tensor:
    if isinstance(image, Image.Image) and image.mode not in ("L", "RGB"):
        raise InputError(f"images should be RGB or grey, not of mode {image.mode}; convert them")
    return image.detach().cpu() if isinstance(image, Tensor) else torch.from_numpy(np.array(image))


def _class_of(label: Any) -> int:
    values = label.reshape(-1).tolist() if hasattr(label, "reshape") else [label]
    if len(values) != 1 or not isinstance(values[0], int | float) or values[0] % 1:
        shown = f"{len(values)} values" if len(values) != 1 else f"{label!r:.80}"
        raise InputError(f"a label should be one class number, not {shown}")
    return int(values[0])


def _key(item: Mapping[str, Any], usual: Sequence[str]) -> Any:
    for key in usual:
        if key in item:
            return key
    raise InputError(f"the dataset's items need one of the keys {', '.join(usual)}")


def _has_channels_first(shape: torch.Size) -> bool:
    if len(shape) == 2:
        return False
    if len(shape) != 3 or (shape[0] in (1, 3)) == (shape[2] in (1, 3)):
        raise InputError(f"an image should have 1 or 3 channels, first or last, not {tuple(shape)}")
    return shape[0] in (1, 3)
