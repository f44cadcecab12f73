"""Pixels and labels in the forms that people save them in, as the ones that we keep."""

from collections.abc import Sequence

import numpy as np

from .. import limits
from ..errors import InputError, unknown

_ROUNDING = 1e-3
"""How far arithmetic on pixels in [0, 1] may have strayed from that range."""


def as_pixels(array: np.ndarray, name: str) -> np.ndarray:
    """uint8 [N, H, W, C], from channels first, last or none, in 0-255 or 0-1."""
    if array.ndim not in (3, 4) or not array.size or array.dtype.kind not in "buif":
        found = f"{array.dtype.name} {list(array.shape)}"
        raise InputError(f"{name} should be numbers of shape [N, H, W, C], not {found}")
    if array.ndim == 3:
        array = array[..., None]
    elif array.shape[1] < min(array.shape[2:]) and array.shape[3] > 4:
        array = array.transpose(0, 2, 3, 1)
    if array.dtype == np.uint8 and (array[0].max() > 1 or array.max() > 1):
        return np.ascontiguousarray(array)
    scale = _scale(array, name)
    pixels = np.empty(array.shape, np.uint8)
    step = max(1, (1 << 20) // array[0].size)  # all at once would take two more copies as floats
    for start in range(0, len(array), step):
        pixels[start : start + step] = np.rint(array[start : start + step] * scale)
    return pixels


def _scale(array: np.ndarray, name: str) -> float:
    low, high = float(array.min()), float(array.max())
    if np.isnan(low):
        raise InputError(f"{name} has NaN among its pixels")
    if low >= -_ROUNDING and high <= 1 + _ROUNDING:
        return 255.0
    if low >= 0 and high <= 255 + _ROUNDING and (high > 16 or (array % 1 == 0).all()):
        return 1.0
    form = "not normalised" if array.dtype.kind == "f" else f"as uint8, not {array.dtype.name}"
    raise InputError(f"{name} runs from {low:g} to {high:g}; save pixels in 0-255 or 0-1, {form}")


def as_names(array: np.ndarray) -> list[str]:
    limits.check_limit(array.size, limits.CLASSES, "classes")
    text = np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array.astype(str)
    return text.ravel().tolist()


def names_among(labels: Sequence[np.ndarray]) -> list[str]:
    """The classes in alphabetical order if the labels are words, and otherwise none."""
    words = {word for each in labels if _is_text(each) for word in as_names(np.unique(each))}
    return [] if all(map(str.isdecimal, words)) else sorted(words)


def as_labels(array: np.ndarray, name: str, classes: Sequence[str]) -> np.ndarray:
    """Class indices, from a row or a column of indices or of names, or from one-hot rows."""
    if _is_text(array):
        words, places = np.unique(array, return_inverse=True)
        indices = np.array([_index(word, classes) for word in as_names(words)])
        array = indices[places].reshape(array.shape)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all():
        array = array.argmax(axis=1)
    elif array.ndim == 2 and len(array) == 1:
        array = array[0]
    wanted = f"{name} should hold one class index for each image, counting from 0"
    if array.ndim != 1 or array.dtype.kind not in "buif":
        raise InputError(f"{wanted}, or one-hot rows; it is {array.dtype.name} {list(array.shape)}")
    valid = (array >= 0) & (array < limits.CLASSES) & (array == np.rint(array))
    if not valid.all():
        row = valid.argmin()
        raise InputError(f"{wanted} and under {limits.CLASSES:,}; row {row} is {array[row]}")
    return array.astype(np.int64)


def _is_text(array: np.ndarray) -> bool:
    return array.dtype.kind in "SU"


def _index(word: str, classes: Sequence[str]) -> int:
    if word in classes:
        return classes.index(word)
    if not word.isdecimal():
        raise unknown("class", word, classes)
    return int(word)
