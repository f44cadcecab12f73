"""Image folders: one folder a class, optionally under `train` and `test`."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import torch

from ..devices import cores
from ..errors import InputError
from ..images import Images
from ..progress import progress
from ..seeds import generator
from .arrays import MAX_CLASSES
from .dataset import Dataset, Quota, held_out, sample_rows
from .framing import Framing, Sides

if TYPE_CHECKING:
    from PIL.Image import Image

T = TypeVar("T")

_SUFFIXES = {
    ".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif",
    ".tiff", ".webp",
}  # fmt: skip
_SPLIT_NAMES = ("train", "training"), ("test", "testing", "val", "valid", "validation")
_ORIENTATION, _QUARTER_TURNS = 0x0112, (5, 6, 7, 8)


def read_folder(folder: Path, framing: Framing, quota: Quota | None = None) -> Dataset:
    """Decode the images, or only a quota of each class in each split."""
    splits = _splits(folder)
    names = sorted({name for split in splits for name in split})
    if not 2 <= len(names) <= MAX_CLASSES:
        raise InputError(
            f"'{folder}' has images in {len(names)} subfolders; it needs one for each class, "
            f"from 2 to {MAX_CLASSES}, such as cats/1.jpg and dogs/1.jpg"
        )
    if all(name.isdecimal() for name in names):
        names.sort(key=int)
    listed = [
        (file, label, part)
        for part, split in enumerate(splits)
        for label, name in enumerate(names)
        for file in split.get(name, ())
    ]
    labels, parts = torch.tensor([entry[1:] for entry in listed]).T
    is_test = parts == 1 if len(splits) == 2 else held_out(labels)
    train, test = (~is_test).nonzero()[:, 0], is_test.nonzero()[:, 0]
    if quota:
        most = quota(len(names))
        train, test = (
            rows[sample_rows(labels[rows], most, generator(0, "sample"))] for rows in (train, test)
        )
    rows = torch.cat([train, test])
    pixels, framing = decode([listed[row][0] for row in rows.tolist()], framing)
    images = Images(pixels=torch.from_numpy(pixels), labels=labels[rows])
    return Dataset(images[: len(train)], images[len(train) :], tuple(names), framing)


def _splits(folder: Path) -> list[dict[str, list[Path]]]:
    """The files of each class, in one or two splits."""
    children = {child.name.lower(): child for child in _visible(folder) if child.is_dir()}
    # "train" may be a class, but then it holds images rather than folders of them.
    splits = [
        next(filter(None, (_classes(children[name]) for name in names if name in children)), {})
        for names in _SPLIT_NAMES
    ]
    if any(len(split) > 1 for split in splits):
        return [split for split in splits if len(split) > 1]
    if len(children) == 1:  # as an unpacked archive often is
        return max(_splits(*children.values()), [_classes(folder)], key=lambda s: len(s[0]))
    return [_classes(folder)]


def _classes(folder: Path) -> dict[str, list[Path]]:
    # macOS spells accented names in a form of its own.
    return {
        unicodedata.normalize("NFC", child.name): files
        for child in _visible(folder)
        if child.is_dir() and (files := list(image_files(child)))
    }


def image_files(folder: Path) -> Iterator[Path]:
    for entry in _visible(folder):
        if entry.suffix.lower() in _SUFFIXES and entry.is_file():
            yield entry
        elif entry.is_dir():
            yield from image_files(entry)


def _visible(folder: Path) -> list[Path]:
    entries = (entry for entry in folder.iterdir() if entry.name not in ("__MACOSX", "@eaDir"))
    return sorted((e for e in entries if not e.name.startswith(".")), key=lambda e: e.name)


def decode(files: list[Path], framing: Framing) -> tuple[np.ndarray, Framing]:
    sizes, greys = zip(*(_opened(file, _header) for file in files), strict=True)
    mode = "L" if all(greys) else "RGB"
    framing = framing.settle(Counter(sizes).most_common(1)[0][0], len(files), len(mode))
    assert framing.result is not None
    pixels = np.empty((len(files), *framing.result, len(mode)), np.uint8)

    def fill(row: int) -> None:
        pixels[row] = _opened(files[row], lambda image: framing(_upright(image).convert(mode)))

    with ThreadPoolExecutor(cores()) as threads:
        list(progress("Reading images", threads.map(fill, range(len(files))), total=len(files)))
    return pixels, framing


def _opened(file: Path, read: Callable[["Image"], T]) -> T:
    from PIL import Image

    try:
        with Image.open(file) as image:
            return read(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image '{file}': {error}") from None


def _header(image: "Image") -> tuple[Sides, bool]:
    """Its upright size and whether it is grey, without decoding it."""
    from PIL.Image import getmodebase

    turned = "exif" in image.info and image.getexif().get(_ORIENTATION) in _QUARTER_TURNS
    width, height = image.size
    return (width, height) if turned else (height, width), getmodebase(image.mode) == "L"


def _upright(image: "Image") -> "Image":
    """Turned as its camera asks, in 8 bits. Like torchvision, `convert` then ignores alpha."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow would clip 16 bits, not scale them
        return Image.fromarray((np.asarray(image) // 257).clip(0, 255).astype(np.uint8))
    return image.convert("RGBA") if image.mode == "P" else image
