"""The figures of a study's page."""

from collections.abc import Sequence
from itertools import cycle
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

_WIDE_RANGE = 20
_MOST_TICKS = 12
_INKS = (*COLOURS, "#1c2024")  # seven inks and six markers tell 42 series apart


@figure(height=3.2)
def means(canvas: "Figure", runs: Sequence[Record], layout: Layout, value: str) -> None:
    """Curves along a numeric axis if there is one, and otherwise a dot for each mean."""
    axes, names = canvas.subplots(), [*layout.columns, *layout.rows]
    along = next((name for name in names if _is_numeric(runs, name)), None)
    places = [along] if along else layout.rows or layout.columns
    others = [name for name in names if name not in places]
    series, categories = grouped(runs, others), list(grouped(runs, places))
    measure, handles = MEASURES[value], {}
    scale = 100 if measure.unit == "%" else 1

    for index, (group, ink, marker) in enumerate(
        zip(series.values(), cycle(_INKS), cycle("osD^vP"))
    ):
        cells = grouped(group, places)
        if along:
            cells = dict(sorted(cells.items()))
            at = np.array([labels[0] for labels in cells], float)
        else:
            offset = 0.8 * ((index + 0.5) / len(series) - 0.5)
            at = np.array([categories.index(labels) + offset for labels in cells])
        mean, margin = scale * _estimates(list(cells.values()), value)
        twin, _ = scale * _estimates(list(cells.values()), measure.twin)
        order = slice(None, None, 1 if along else -1)
        style: dict[str, Any] = {
            "color": ink,
            "marker": marker,
            "ls": "-" if along else "",
            "ms": 4.5,
        }
        bars = {"yerr" if along else "xerr": margin, "elinewidth": 0.8, "capsize": 2}
        line, *_ = axes.errorbar(*(at, mean)[order], **style, **bars)
        line.set_clip_on(False)
        if others:
            handles[joined([group[0].labels[name] for name in others])] = line
        style |= {"ls": ":" if along else "", "mfc": "none", "lw": 1, "alpha": 0.6}
        axes.plot(*(at, twin)[order], clip_on=False, **style)
        for place, amount, cell in zip(at, mean, cells.values(), strict=True):
            if np.isfinite(amount) and (signs := marks(cell)):
                axes.annotate(signs, (place, amount)[order], (4, 4), textcoords="offset points")

    if estimate(runs, measure.twin):
        handles["Twin"] = axes.plot([], [], **style | {"color": "black", "marker": "o"})[0]  # pyright: ignore
    limits = (0, 100) if measure.unit == "%" else (0, None)
    if along:
        _number_line(axes, sorted(float(labels[0]) for labels in categories))
        axes.set(xlabel=along, ylim=limits, title=heading(value))
    else:
        canvas.set_figheight(0.9 + len(categories) * max(0.28, 0.13 * len(series)))
        axes.set_yticks(range(len(categories)), [_brief(joined(each)) for each in categories])
        axes.set(xlim=limits, ylim=(len(categories) - 0.5, -0.5), title=heading(value))
    axes.grid(axis="y" if along else "x", color="#e8ebee")
    if handles:
        canvas.set_figheight(max(canvas.get_figheight(), 0.5 + 0.19 * len(handles)))
        title = _brief(", ".join(others))
        canvas.legend(
            handles.values(), map(_brief, handles), loc="outside right upper", title=title
        )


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
