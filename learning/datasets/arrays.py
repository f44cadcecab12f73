"""Datasets from NumPy arrays and `.npz` files."""

import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, product
from pathlib import Path

import numpy as np
import torch

from ..errors import InputError
from ..images import Images
from .dataset import Dataset, held_out

_SPLITS = (("x_train", "y_train"), ("x_test", "y_test"))
_SINGLE_SPLITS = (
    *_SPLITS,
    *product(("x", "X", "images", "data"), ("y", "Y", "labels", "targets")),
    ("arr_0", "arr_1"),
)
MAX_CLASSES = 10_000


def read_npz(path: Path) -> Dataset:
    with open_npz(path) as arrays:
        return from_arrays(arrays)


@contextmanager
def open_npz(path: Path, what: str = "a dataset") -> Iterator[Mapping[str, np.ndarray]]:
    """Its arrays, read on demand. A fault found inside the block is blamed on the file."""
    try:
        if not zipfile.is_zipfile(path):
            raise InputError("it is not an .npz archive, or it is cut short")
        with np.load(path, allow_pickle=False) as arrays:
            yield arrays
    except (OSError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {what} from '{path}': {error}") from None


def from_arrays(arrays: Mapping[str, np.ndarray]) -> Dataset:
    """Check `x_train`, `y_train`, `x_test`, `y_test` and the optional `classes`.

    Of a single pair, such as `x` and `y`, a fifth is held out for testing.
    """
    train, test = _splits(arrays)
    if train.shape != test.shape:
        raise InputError(f"x_train has images of {train.shape} but x_test of {test.shape}")
    count = int(torch.cat([train.labels, test.labels]).max()) + 1
    if not 2 <= count <= MAX_CLASSES:
        raise InputError(f"the labels give {count} classes; between 2 and {MAX_CLASSES} are needed")
    names = np.asarray(arrays.get("classes", range(count))).astype(str).ravel().tolist()
    if len(names) < count:
        raise InputError(f"classes has {len(names)} names but the labels go up to {count - 1}")
    return Dataset(train, test, tuple(names))


def _splits(arrays: Mapping[str, np.ndarray]) -> tuple[Images, Images]:
    begun = [pair for pair in _SPLITS if any(key in arrays for key in pair)]
    single = [pair for pair in _SINGLE_SPLITS if all(key in arrays for key in pair)]
    if single and len(begun) < 2:
        whole = _images(arrays, *single[0])
        test = held_out(whole.labels)
        return whole[~test], whole[test]
    if missing := [key for key in chain(*begun or _SPLITS) if key not in arrays]:
        raise InputError(f"{', '.join(missing)} missing; found {', '.join(arrays) or 'nothing'}")
    return _images(arrays, *_SPLITS[0]), _images(arrays, *_SPLITS[1])


def _images(arrays: Mapping[str, np.ndarray], x: str, y: str) -> Images:
    pixels, labels = as_pixels(np.asarray(arrays[x]), x), _labels(np.asarray(arrays[y]), y)
    if len(pixels) != len(labels):
        raise InputError(f"{x} has {len(pixels)} images but {y} {len(labels)} labels")
    return Images(pixels=torch.from_numpy(pixels), labels=torch.from_numpy(labels))


def as_pixels(array: np.ndarray, name: str) -> np.ndarray:
    if array.ndim not in (3, 4) or not array.size or array.dtype.kind not in "uif":
        raise InputError(f"{name} should be numbers of shape [N, H, W, C], not {list(array.shape)}")
    if array.ndim == 3:
        array = array[..., None]
    elif array.shape[1] < min(array.shape[2:]) and array.shape[3] > 4:
        array = array.transpose(0, 2, 3, 1)
    if array.dtype != np.uint8:
        low, high = array.min(), array.max()
        if low >= 0 and high <= 1:
            array = np.rint(array * 255.0)
        elif not (low >= 0 and high <= 255 and (high > 16 or (array % 1 == 0).all())):
            raise InputError(
                f"{name} runs from {low:g} to {high:g}; save pixels in 0-255 or 0-1, not normalised"
            )
        elif array.dtype.kind == "f":
            array = np.rint(array)
    return np.ascontiguousarray(array, np.uint8)


def _labels(array: np.ndarray, name: str) -> np.ndarray:
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all():
        array = array.argmax(axis=1)
    if array.ndim != 1 or array.dtype.kind not in "buif" or (array < 0).any() or (array % 1).any():
        raise InputError(f"{name} should hold one class index for each image, counting from 0")
    return array.astype(np.int64)
