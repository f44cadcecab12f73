"""Options that describe someone else's model, shared by `audit` and `repair`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..learning.errors import InputError

Weights = Annotated[
    Path, Argument(help="A weights file, a run's folder, or a timm or Hugging Face model folder.")
]
Data = Annotated[
    str,
    Option(metavar="SOURCE", help="Clean images: a name, an .npz, an image or an IDX folder."),
]
Model = Annotated[
    str | None,
    Option(
        metavar="KIND",
        help="A built-in kind, timm:NAME, torchvision:NAME or FILE.py:FACTORY. "
        "A run's weights and a model folder need none.",
    ),
]
Detectors = Annotated[
    list[str] | None,
    Option("--detector", metavar="KIND", help="Repeat it to run several. [default: auto]"),
]
Mean = Annotated[str | None, Option(metavar="R,G,B", help="Subtracted from pixels in [0, 1].")]
Std = Annotated[str | None, Option(metavar="R,G,B", help="What they are then divided by.")]
Size = Annotated[
    int | None, Option(min=1, metavar="N", help="Resize to NxN; with --crop, the shorter side.")
]
Crop = Annotated[int | None, Option(min=1, metavar="N", help="Keep NxN pixels from the centre.")]
Classes = Annotated[
    Path | None, Option(metavar="FILE", help="The model's class names, one a line or as JSON.")
]
Layer = Annotated[
    str | None, Option(metavar="NAME", help="The layer whose output is the features.")
]
References = Annotated[
    list[Path] | None,
    Option("--reference", metavar="WEIGHTS", help="A clean model of the same task. Repeatable."),
]
TimeLimit = Annotated[
    float | None, Option(metavar="SECONDS", help="Stop an audit here, listing what is unscanned.")
]
Seed = Annotated[int, Option(metavar="N")]


def numbers(text: str | None, option: str) -> list[float] | None:
    """One for each channel, or one for all. Brackets may come along from Python code."""
    if text is None:
        return None
    try:
        return [float(word) for word in text.strip("()[] ").replace(",", " ").split() or [""]]
    except ValueError:
        raise InputError(f"{option} takes numbers such as 0.5,0.5,0.5, not {text!r}") from None
