"""Datasets from NumPy arrays and `.npz` files."""

import re
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from .. import limits
from ..errors import InputError
from ..images import Images
from .dataset import Dataset, held_out
from .values import as_labels, as_names, as_pixels, names_among

_PIXELS, _LABELS = ("x", "images", "data"), ("y", "labels", "targets")
_TESTS = ("test", "val", "valid", "validation")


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
            members = arrays.zip.infolist()
            if members and not any(each.filename.endswith(".npy") for each in members):
                raise InputError("it holds no NumPy arrays; unpack images, and name their folder")
            size = sum(each.file_size for each in members)
            limits.check_bytes(size, limits.ARRAY_BYTES, "unpacked, it")
            yield arrays
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        advice = "; save numbers or text, as with astype(str)" * ("allow_pickle" in str(error))
        raise InputError(f"cannot read {what} from '{path}': {error}{advice}") from None


def from_arrays(arrays: Mapping[str, np.ndarray]) -> Dataset:
    """Check `x_train`, `y_train`, `x_test`, `y_test` and the optional `classes`.

    Of a single pair, such as `x` and `y`, a fifth is held out for testing.
    """
    pairs = _pairs(list(arrays))
    written = {y: np.asarray(arrays[y]) for _, y in pairs}
    named = "classes" in arrays
    names = as_names(np.asarray(arrays["classes"])) if named else names_among([*written.values()])

    def read(x: str, y: str) -> Images:
        labels, pixels = as_labels(written[y], y, names), as_pixels(np.asarray(arrays[x]), x)
        if len(pixels) != len(labels):
            raise InputError(f"{x} has {len(pixels)} images but {y} {len(labels)} labels")
        return Images(pixels=torch.from_numpy(pixels), labels=torch.from_numpy(labels))

    splits = [read(x, y) for x, y in pairs]
    if len(splits) == 1:
        rows = held_out(splits[0].labels)
        splits = [splits[0][~rows], splits[0][rows]]
    train, test = splits
    if train.shape != test.shape:
        raise InputError(f"x_train has images of {train.shape} but x_test of {test.shape}")
    count = int(torch.cat([train.labels, test.labels]).max()) + 1
    if count < 2:
        raise InputError("the labels give 1 class; at least 2 are needed")
    if named and len(names) < count:
        raise InputError(f"classes has {len(names)} names but the labels go up to {count - 1}")
    return Dataset(train, test, tuple(names or map(str, range(count))))


def _pairs(keys: Collection[str]) -> list[tuple[str, str]]:
    """The keys of each split's pixels and labels. `X_train` and `train_images` are `x_train`."""
    by_words = {frozenset(re.split(r"[\W_]+", key.lower())): key for key in keys}

    def find(roles: tuple[str, ...], *split: str) -> str | None:
        if (usual := "_".join((roles[0], *split))) in keys:
            return usual
        return next(filter(None, (by_words.get(frozenset({role, *split})) for role in roles)), None)

    def pair(*split: str) -> tuple[str | None, str | None]:
        return find(_PIXELS, *split), find(_LABELS, *split)

    stand_ins = (name for name in _TESTS if all(pair(name)))
    test = "test" if any(pair("test")) else next(stand_ins, "test")
    begun = {name: pair(name) for name in ("train", test) if any(pair(name))}
    # With more than two unnamed arrays, nothing says which are the test images.
    unnamed = ("arr_0", "arr_1") if "arr_1" in keys and "arr_2" not in keys else (None, None)
    whole = [(x, y) for x, y in (*begun.values(), pair(), unnamed) if x and y]
    if whole and len(begun) < 2:
        return whole[:1]
    missing = [
        f"{role}_{name}"
        for name in begun or ("train", "test")
        for role, key in zip("xy", pair(name), strict=True)
        if not key
    ]
    if missing:
        raise InputError(f"{', '.join(missing)} missing; found {', '.join(keys) or 'nothing':.200}")
    return whole[:2]
