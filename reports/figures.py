"""The look that every figure shares: readable in grey and by the colour-blind."""

import io
import warnings
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Concatenate, ParamSpec

from .pages import data_url

if TYPE_CHECKING:
    from matplotlib.figure import Figure

P = ParamSpec("P")

# From Okabe and Ito's palette.
BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY = COLOURS = (
    "#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#56b4e9",
)  # fmt: skip
GREY = "#b4b9c0"


def figure(
    width: float = 7.0, height: float = 2.8
) -> Callable[[Callable[Concatenate["Figure", P], None]], Callable[P, str]]:
    """Turn `draw(figure, ...)` into a function of `...` that returns an image's `src`."""

    def decorate(draw: Callable[Concatenate["Figure", P], None]) -> Callable[P, str]:
        @wraps(draw)
        def render(*args: P.args, **kwargs: P.kwargs) -> str:
            import matplotlib
            from matplotlib.figure import Figure

            file = io.BytesIO()
            with matplotlib.rc_context(_style()), warnings.catch_warnings():
                # The text stays text, so the browser's fonts supply what matplotlib's lack.
                warnings.filterwarnings("ignore", "Glyph .* missing")
                canvas = Figure((width, height), layout="constrained")
                draw(canvas, *args, **kwargs)
                canvas.savefig(file, format="svg", metadata={"Date": None})
            return data_url(file.getvalue(), "image/svg+xml")

        return render

    return decorate


def _style() -> dict:
    from cycler import cycler

    return {
        "axes.prop_cycle": cycler(color=COLOURS, marker=list("osD^vP")),
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlesize": 10,
        "axes.titlelocation": "left",
        "font.size": 9,
        "legend.frameon": False,
        "lines.markersize": 3.5,
        "svg.fonttype": "none",
        "svg.hashsalt": "backfire",
        "text.parse_math": False,  # class names may hold dollar signs
    }
