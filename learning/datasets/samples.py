"""Datasets from (image, label) pairs, such as a torch `Dataset` gives, and their stored copies."""

import io
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..cache import cache_folder
from ..errors import InputError
from ..files import write_atomically
from ..progress import progress
from ..seeds import global_generator
from .arrays import from_arrays, read_npz
from .dataset import Dataset
from .framing import Framing, Sides


def from_samples(
    splits: Sequence[Any], classes: Iterable[str] | None = None, size: int | Sides | None = None
) -> Dataset:
    """Convert one split, or a training and a test split. Images take `size` or the commonest."""
    with global_generator(0, "samples"):  # a dataset's transform may draw from it
        pairs = [list(_pairs(split)) for split in splits]
    shapes = Counter(image.shape for split in pairs for image, _ in split)
    if not all(pairs):
        raise InputError("the dataset has no images")
    channels = max(shape[2] for shape in shapes)
    usual = shapes.most_common(1)[0][0][:2]
    framing = Framing(size=size).settle(usual, shapes.total(), channels)
    arrays = {} if classes is None else {"classes": np.array(list(classes))}
    for name, split in zip(("train", "test"), pairs, strict=False):
        images = [_framed(image, framing, channels) for image, _ in split]
        arrays[f"x_{name}"] = np.stack(images)
        arrays[f"y_{name}"] = np.array([label for _, label in split])
    return from_arrays(arrays)


def stored(given: Any, size: int | Sides | None = None) -> Path:
    """The file, named by content, that stands for a torch `Dataset` or a (train, test) pair.

    Unlike the object, its path can go into a scenario file, a message or a cache key.
    """
    is_pair = isinstance(given, tuple | list) and len(given) == 2
    splits = given if is_pair else [given]
    dataset = from_samples(splits, _class_names(splits[0]), size)
    path = cache_folder() / "datasets" / f"{dataset.digest[:32]}.npz"
    try:
        if not _holds(path, dataset):
            write_npz(path, dataset)
    except OSError as error:
        raise InputError(f"cannot store the dataset ({error}); set BACKFIRE_CACHE") from None
    return path


def _holds(path: Path, dataset: Dataset) -> bool:
    try:
        return read_npz(path).digest == dataset.digest
    except InputError:  # missing or damaged
        return False


def write_npz(path: Path, dataset: Dataset) -> None:
    arrays: dict[str, Any] = {"classes": np.array(dataset.classes)}
    for name, split in (("train", dataset.train), ("test", dataset.test)):
        arrays |= {f"x_{name}": split.pixels.numpy(), f"y_{name}": split.labels.numpy()}
    content = io.BytesIO()
    np.savez(content, **arrays)
    write_atomically(path, content.getvalue())


def _class_names(split: Any) -> list[str] | None:
    while isinstance(split, torch.utils.data.Subset):
        split = split.dataset
    names = getattr(split, "classes", None)
    # A target transform makes labels that the names no longer describe.
    return names if isinstance(names, list) and not getattr(split, "target_transform", 0) else None


def _pairs(split: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    count = len(split) if isinstance(split, Sized) else None
    if not isinstance(split, Iterable):
        if count is None or not hasattr(split, "__getitem__"):
            raise InputError(f"should be a name, a path or a torch Dataset, not {split!r:.60}")
        split = map(split.__getitem__, range(count))  # pyright: ignore[reportAttributeAccessIssue]
    for sample in progress("Converting images", split, total=count):
        if not isinstance(sample, tuple | list) or len(sample) < 2:
            raise InputError(f"a sample should be (image, label), not a {type(sample).__name__}")
        yield _planes_last(sample[0]), np.asarray(sample[1])


def _planes_last(image: Any) -> np.ndarray:
    """[H, W, C] from a Pillow image, a tensor [C, H, W], or an array in either order."""
    if getattr(image, "mode", None) in ("1", "P", "LA", "RGBA", "CMYK"):
        image = image.convert("L" if image.mode in ("1", "LA") else "RGB")
    array = image.numpy(force=True) if torch.is_tensor(image) else np.asarray(image)
    if array.ndim not in (2, 3):
        raise InputError(f"an image should have 2 or 3 dimensions, not {list(array.shape)}")
    if array.ndim == 3 and array.shape[0] < min(array.shape[1:]) and array.shape[2] > 4:
        return array.transpose(1, 2, 0)
    return np.atleast_3d(array)


def _framed(image: np.ndarray, framing: Framing, channels: int) -> np.ndarray:
    from PIL.Image import fromarray

    if image.shape[:2] != framing.result:
        planes = image if image.dtype == np.uint8 else image.astype(np.float32)
        image = np.dstack([framing(fromarray(plane)) for plane in planes.transpose(2, 0, 1)])
    if image.shape[2] not in (1, channels):
        raise InputError(f"some images have {image.shape[2]} channels and others {channels}")
    return np.broadcast_to(image, (*image.shape[:2], channels))
