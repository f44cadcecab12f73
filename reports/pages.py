"""Rendering a page. Everything is inlined, and everything that is not ours is escaped."""

import base64
import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from ..learning.errors import InputError
from ..learning.files import write_atomically
from .figures import Chart
from .tables import counted, percent

if TYPE_CHECKING:
    from torch import Tensor


def write_page(path: Path, template: str, replaces: Iterable[str] = (), **values: Any) -> None:
    """A template calls `attach` to store files beside the page, and gets a link to each.

    `replaces` names the figures that an earlier page may have had, and that tell of other results.
    """
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    folder = path.with_name(f"{path.stem}-figures")
    files: dict[Path, bytes] = {}

    def attach(name: str, forms: Mapping[str, bytes]) -> dict[str, str]:
        files.update({folder / f"{name}.{form}": content for form, content in forms.items()})
        return {form: quote(f"{folder.name}/{name}.{form}") for form in forms}

    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(png=_png, svg=_svg, percent=percent, counted=counted)
    environment.globals.update({"attach": attach})
    # A file's name may hold bytes that are no text.
    files[path] = environment.get_template(template).render(values).encode(errors="replace")
    earlier = {folder / f"{name}.{form}" for name in replaces for form in ("svg", "pdf")}
    try:
        for file in filter(Path.is_file, earlier - files.keys()):
            file.unlink()
        for file, content in files.items():
            write_atomically(file, content)
    except OSError as error:
        raise InputError(f"cannot write the report '{path}': {error.strerror}") from None


def _svg(chart: Chart) -> str:
    return _data_url(chart["svg"], "image/svg+xml")


def _png(pixels: "Tensor") -> str:
    """One uint8 image [H, W, C]. Unless it is RGB, its first channel is shown in grey."""
    from PIL import Image

    file = io.BytesIO()
    shown = pixels if pixels.shape[-1] == 3 else pixels[..., 0]
    Image.fromarray(shown.cpu().numpy()).save(file, "png")
    return _data_url(file.getvalue(), "image/png")


def _data_url(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
