"""Folders of IDX files, the form in which MNIST and its relatives are published."""

import gzip
import math
import re
import zlib
from pathlib import Path

import numpy as np

from .. import limits
from ..errors import InputError
from .arrays import from_arrays
from .dataset import Dataset

_NAME = re.compile(r"(train|t10k|test)[-_.](images|labels)[-_.]idx\d[-_.]\w+(\.gz)?$")
_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


def idx_files(folder: Path) -> dict[str, Path]:
    """The folder's IDX files, as `x_train` and so on. Torchvision keeps them under `raw`."""
    found: dict[str, Path] = {}
    for file in sorted([*folder.glob("*"), *folder.glob("raw/*")]):
        match = _NAME.search(file.name.lower())
        if match and file.is_file() and not file.name.startswith("."):
            key = f"{'x' if match[2] == 'images' else 'y'}_{match[1].replace('t10k', 'test')}"
            other = found.setdefault(key, file)
            if other.name.removesuffix(".gz") != file.name.removesuffix(".gz"):
                raise InputError(f"'{folder}' has both {other.name} and {file.name}; keep one set")
    return found


def read_idx(folder: Path) -> Dataset:
    arrays = {key: _read(file) for key, file in idx_files(folder).items()}
    try:
        return from_arrays(arrays)
    except InputError as error:
        raise InputError(f"cannot read '{folder}': {error}") from None


def _read(file: Path) -> np.ndarray:
    try:
        with file.open("rb") as raw:
            packed = raw.peek().startswith(b"\x1f\x8b")  # browsers unpack one and keep its name
            content = gzip.GzipFile(fileobj=raw) if packed else raw
            _, _, code, rank = content.read(4)
            shape = np.frombuffer(content.read(4 * rank), ">u4", rank).tolist()
            size = math.prod(shape) * np.dtype(_TYPES[code]).itemsize
            limits.check_bytes(size, limits.ARRAY_BYTES, f"'{file}'")
            # One byte more finds the end, where gzip checks its sum, or else spoils the shape.
            return np.frombuffer(content.read(size + 1), _TYPES[code]).reshape(shape).copy()
    except InputError:
        raise
    except (OSError, EOFError, zlib.error, LookupError, ValueError):
        raise InputError(f"cannot read '{file}': it is not an IDX file, or is cut short") from None
