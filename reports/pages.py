"""Rendering a page. Everything is inlined, and everything that is not ours is escaped."""

import base64
import io
from pathlib import Path
from typing import Any

from torch import Tensor

from ..learning.files import write_atomically
from .tables import percent


def write_page(path: Path, template: str, **values: Any) -> Path:
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"png": _png, "percent": percent}
    write_atomically(path, environment.get_template(template).render(values))
    return path


def data_url(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _png(pixels: Tensor) -> str:
    """One uint8 image [H, W, C]. Unless it is RGB, its first channel is shown in grey."""
    from PIL import Image

    file = io.BytesIO()
    shown = pixels if pixels.shape[-1] == 3 else pixels[..., 0]
    Image.fromarray(shown.cpu().numpy()).save(file, "png")
    return data_url(file.getvalue(), "image/png")
