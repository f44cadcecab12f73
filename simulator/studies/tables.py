"""The tables of means that a study's `[table]` asks for."""

from collections.abc import Sequence

from .axes import Label
from .definition import Layout
from .intervals import Estimate, estimate, grouped
from .markup import Sheet
from .records import MEASURES, Record

NOTHING = "-"
_MARKS = {
    "†": (("diverged", "collapsed"), "leaves out runs that diverged or collapsed"),
    "‡": (("failed", "missing"), "lacks runs that failed or are not done"),
}


def mean_sheets(runs: Sequence[Record], layout: Layout) -> list[Sheet]:
    """A table for each value, or where no axis makes columns, one with the values as columns."""
    if layout.columns or not layout.values:
        return [_measure_sheet(runs, layout, value) for value in layout.values]
    rows = [
        [*map(str, labels), *(_cell(group, value, layout) for value in layout.values)]
        for labels, group in grouped(runs, layout.rows).items()
    ]
    headers = [*layout.rows, *map(heading, layout.values)]
    return [Sheet("Means", headers, rows, len(layout.rows), _note(runs, layout, layout.values))]


def _measure_sheet(runs: Sequence[Record], layout: Layout, value: str) -> Sheet:
    columns = list(grouped(runs, layout.columns))
    rows = []
    for labels, row in grouped(runs, layout.rows).items():
        cells = grouped(row, layout.columns)
        rows.append([*map(str, labels), *(_cell(cells.get(c, []), value, layout) for c in columns)])
    title = f"{heading(value)} by {' and '.join(layout.columns)}"
    headers = [*layout.rows, *map(joined, columns)]
    return Sheet(title, headers, rows, len(layout.rows), _note(runs, layout, [value]))


def heading(value: str) -> str:
    measure = MEASURES[value]
    return f"{measure.title} ({measure.unit})" if measure.unit else measure.title


def joined(labels: Sequence[Label]) -> str:
    return ", ".join(str(label) for label in labels if label != "")


def marks(runs: Sequence[Record]) -> str:
    """The footnote signs that a mean over these runs must carry."""
    present = {run.status for run in runs}
    return "".join(sign for sign, (statuses, _) in _MARKS.items() if present & set(statuses))


def _cell(runs: Sequence[Record], value: str, layout: Layout) -> str:
    measure = MEASURES[value]

    def number(amount: float) -> str:
        return {"%": f"{100 * amount:.1f}", "s": f"{amount:.1f}", "": f"{amount:.3f}"}[measure.unit]

    text = NOTHING
    if found := estimate(runs, value):
        text = number(found.mean) + ("" if found.margin is None else f" ± {number(found.margin)}")
    if twin := _twin(runs, value, layout):
        text += f" ({number(twin.mean)})"
    return f"{text} {marks(runs)}".rstrip()


def _twin(runs: Sequence[Record], value: str, layout: Layout) -> Estimate | None:
    return estimate(runs, MEASURES[value].twin) if layout.twin else None


def _note(runs: Sequence[Record], layout: Layout, values: Sequence[str]) -> str:
    cells = grouped(runs, (*layout.rows, *layout.columns)).values()
    found = (estimate(cell, value) for cell in cells for value in values)
    counts = sorted({each.runs for each in found if each})
    sentences = []
    if counts == [1]:
        sentences.append("One run a cell.")
    elif counts:
        span = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0]
        sentences.append(f"Mean ± 95% interval over {span} runs.")
    if any(_twin(runs, value, layout) for value in values):
        sentences.append("In brackets: the twin, trained with no poison and no defense.")
    return " ".join([*sentences, *(f"{sign} {_MARKS[sign][1]}." for sign in marks(runs))])
