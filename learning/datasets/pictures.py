"""Image files of any size and format, decoded into one array."""

import logging
import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from .. import limits
from ..devices import cores
from ..errors import InputError
from ..progress import progress
from .framing import Framing, Sides
from .values import as_pixels

if TYPE_CHECKING:
    from PIL.Image import Image

T = TypeVar("T")

SUFFIXES = {
    ".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png",
    ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp",
}  # fmt: skip
# Pillow goes by content, and would hand PostScript named `1.png` to Ghostscript to run.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000", "TGA")
_ORIENTATION, _QUARTER_TURNS = 0x0112, (5, 6, 7, 8)


def decode(files: list[Path], framing: Framing) -> tuple[np.ndarray, Framing]:
    """The pixels as uint8 [N, H, W, C], and the framing that was settled on."""
    # Pillow warns of damaged EXIF data, and of sizes that our own limit allows.
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(cores()) as threads:
        sizes, greys = zip(*(_opened(file, _header) for file in files), strict=True)
        mode = "L" if all(greys) else "RGB"
        framing = framing.settle(Counter(sizes).most_common(1)[0][0], len(files), len(mode))
        assert framing.result is not None
        pixels = np.empty((len(files), *framing.result, len(mode)), np.uint8)

        def fill(row: int) -> None:
            pixels[row] = _opened(files[row], lambda image: framing(_upright(image, mode)))

        list(progress("Reading images", threads.map(fill, range(len(files))), total=len(files)))
    _check_black(files, pixels)
    return pixels, framing


def _check_black(files: list[Path], pixels: np.ndarray) -> None:
    if not (black := [file for file, image in zip(files, pixels, strict=True) if not image.any()]):
        return
    message = (
        f"{len(black)} of {len(files)} images read as all black, such as '{black[0]}': alpha is "
        "ignored, and of 16 bits the upper 8 are kept"
    )
    if len(black) == len(files):
        raise InputError(f"{message}; save them as opaque 8-bit images")
    logging.getLogger("backfire").warning(message)


def _opened(file: Path, read: Callable[["Image"], T]) -> T:
    from PIL import Image

    Image.init()
    try:
        with Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            return read(image)
    except Image.UnidentifiedImageError:
        cause = "it is empty, damaged, or not in a format such as PNG or JPEG"
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = str(error)
    raise InputError(f"cannot read the image '{file}': {cause}")


def _header(image: "Image") -> tuple[Sides, bool]:
    """Its upright size and whether it is grey, without decoding it."""
    from PIL.Image import getmodebase

    width, height = image.size
    limits.check_limit(width * height, limits.IMAGE_PIXELS, "pixels")
    turned = "exif" in image.info and image.getexif().get(_ORIENTATION) in _QUARTER_TURNS
    return (width, height) if turned else (height, width), getmodebase(image.mode) == "L"


def _upright(image: "Image", mode: str) -> "Image":
    """Turned as its camera asks, in 8 bits. Like torchvision, `convert` ignores alpha."""
    from PIL import Image, ImageOps

    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow would clip these, not scale them
        deep = np.asarray(image)[None]
        scaled = as_pixels(deep, "it") if image.mode == "F" else (deep >> 8).clip(0, 255)
        image = Image.fromarray(scaled.astype(np.uint8).reshape(deep.shape[1:]))
    return image if image.mode == mode else image.convert(mode)
