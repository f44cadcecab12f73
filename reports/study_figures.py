"""The figures of a study's page."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..simulator.studies import Layout
from ..simulator.studies.intervals import estimate, grouped
from ..simulator.studies.records import MEASURES, Record
from ..simulator.studies.tables import heading, joined, marks
from .figures import COLOURS, figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

_WIDE_RANGE = 20
_MOST_TICKS = 12
_INKS = (*COLOURS, "#1c2024")  # seven inks and six markers tell 42 series apart
_MARKERS = "osD^vP"
_TWIN: dict[str, Any] = {"mfc": "none", "ms": 4.5, "lw": 1, "alpha": 0.6}


@figure(height=3.2)
def means(canvas: "Figure", runs: Sequence[Record], layout: Layout, value: str) -> None:
    """Curves along a numeric axis if there is one, and otherwise a dot for each mean."""
    axes, names = canvas.subplots(), [*layout.columns, *layout.rows]
    along = next((name for name in names if _is_numeric(runs, name)), None)
    places = [along] if along else layout.rows or layout.columns
    others = [name for name in names if name not in places]
    series, categories = grouped(runs, others), list(grouped(runs, places))
    legend = {}
    for index, (labels, group) in enumerate(series.items()):
        cells = grouped(group, places)
        if along:
            placed = {float(place[0]): cells[place] for place in sorted(cells)}
        else:
            offset = 0.8 * ((index + 0.5) / len(series) - 0.5)
            placed = {categories.index(place) + offset: cell for place, cell in cells.items()}
        look = {"color": _INKS[index % len(_INKS)], "marker": _MARKERS[index % len(_MARKERS)]}
        line = _draw_series(axes, placed, value, look, curve=bool(along))
        legend |= {joined(labels): line} if others else {}
    if estimate(runs, MEASURES[value].twin):
        (legend["Twin"],) = axes.plot([], [], "ko:" if along else "ko", **_TWIN)

    limits = (0, 100) if MEASURES[value].unit == "%" else (0, None)
    if along:
        _number_line(axes, sorted(float(place[0]) for place in categories))
        axes.set(xlabel=along, ylim=limits)
    else:
        canvas.set_figheight(0.9 + len(categories) * max(0.28, 0.13 * len(series)))
        axes.set_yticks(range(len(categories)), [_brief(joined(each)) for each in categories])
        axes.set(xlim=limits, ylim=(len(categories) - 0.5, -0.5))
    axes.set_title(heading(value), pad=9)
    axes.grid(axis="y" if along else "x", color="#e8ebee")
    if legend:
        canvas.set_figheight(max(canvas.get_figheight(), 0.5 + 0.19 * len(legend)))
        title = _brief(", ".join(others))
        canvas.legend(legend.values(), map(_brief, legend), loc="outside right upper", title=title)


def _draw_series(
    axes: "Axes", cells: dict[float, list[Record]], value: str, look: dict[str, Any], *, curve: bool
) -> "Line2D":
    """Means with their intervals, and the twin's. Dots lie on their side, for long labels."""

    def point(place: Any, amount: Any) -> tuple[Any, Any]:
        return (place, amount) if curve else (amount, place)

    scale = 100 if MEASURES[value].unit == "%" else 1
    places, groups = list(cells), list(cells.values())
    mean, margin = scale * _estimates(groups, value)
    twin, _ = scale * _estimates(groups, MEASURES[value].twin)
    bars = {"yerr" if curve else "xerr": margin, "elinewidth": 0.8, "capsize": 2, "ms": 4.5}
    line, *_ = axes.errorbar(*point(places, mean), ls="-" if curve else "", **look, **bars)
    line.set_clip_on(False)
    axes.plot(*point(places, twin), ls=":" if curve else "", clip_on=False, **look, **_TWIN)
    for place, amount, group in zip(places, mean, groups, strict=True):
        if np.isfinite(amount) and (signs := marks(group)):
            axes.annotate(signs, point(place, amount), (4, 4), textcoords="offset points")
    return line


def _is_numeric(runs: Sequence[Record], name: str) -> bool:
    labels = {run.labels[name] for run in runs}
    return len(labels) > 1 and not any(isinstance(label, str) for label in labels)


def _estimates(cells: Sequence[Sequence[Record]], value: str | None) -> np.ndarray:
    """Means and margins, [2, cells], with NaN for what is not known."""
    return np.array([(estimate(cell, value) or (None, None))[:2] for cell in cells], float).T


def _number_line(axes: "Axes", values: Sequence[float]) -> None:
    least = min((value for value in values if value > 0), default=0)
    if values[0] >= 0 and values[-1] >= _WIDE_RANGE * least:
        if values[0]:
            axes.set_xscale("log")
        else:
            axes.set_xscale("symlog", linthresh=least, linscale=0.4)
    if len(values) <= _MOST_TICKS:
        axes.set_xticks(values, [f"{value:g}" for value in values])
        axes.minorticks_off()


def _brief(text: str) -> str:
    return text if len(text) <= 36 else f"{text[:20]}…{text[-15:]}"
