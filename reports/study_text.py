"""A study in words and tables, for both the terminal and the page."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import timedelta

from ..simulator.studies import Preview, StudyResult
from ..simulator.studies.markup import Sheet
from ..simulator.studies.records import MEASURES, Record
from .tables import MISSING, Table, counted, percent

_STATUSES = {"missing": "not done"}


def for_terminal(result: StudyResult | Preview) -> Iterator[str | Table]:
    if isinstance(result, Preview):
        yield from (run_table(result.runs), standing(result.runs), forecast(result))
        return
    for sheet in result.sheets():
        yield from filter(None, (sheet.title, as_table(sheet), sheet.note))
    yield from (trouble_table(result.runs), standing(result.runs))


def as_table(sheet: Sheet) -> Table:
    return Table(sheet.headers, sheet.rows)


def standing(runs: Sequence[Record]) -> str:
    """How many runs are done, and what became of the others."""
    counts = Counter(run.status for run in runs)
    if not counts.keys() - {"done"}:
        return f"{counted(len(runs), 'run')}, all done."
    parts = (f"{count:,} {_STATUSES.get(status, status)}" for status, count in counts.items())
    return f"{counted(len(runs), 'run')}: {', '.join(parts)}."


def forecast(preview: Preview) -> str:
    if not preview.pending:
        return f"Nothing is left to run in {preview.folder}."
    return (
        f"The settings and data are in order. With {counted(preview.workers, 'worker')}, plain "
        f"training for {counted(preview.pending, 'run')} would take about "
        f"{timedelta(seconds=round(preview.seconds))} (h:mm:ss). "
        "Defenses, scoring and audits come on top."
    )


def trouble_table(runs: Sequence[Record]) -> Table:
    rows = [
        [run.name, run.status, run.cause, f"runs/{run.key}" + ".log" * (not run.finished)]
        for run in runs
        if run.status not in ("done", "missing")
    ]
    return Table(["Run", "Status", "Cause", "See"], rows).without_empty_columns()


def run_table(runs: Sequence[Record], values: Sequence[str] = ()) -> Table:
    def shown(run: Record, value: str) -> str:
        if (amount := run.measures.get(value)) is None:
            return MISSING
        return percent(amount) if MEASURES[value].unit == "%" else f"{amount:.2f}"

    rows = [
        [
            *map(str, (*run.labels.values(), run.seed)),
            _STATUSES.get(run.status, run.status),
            *(shown(run, value) for value in values),
            run.key,
        ]
        for run in runs
    ]
    names = list(runs[0].labels) if runs else []
    return Table([*names, "Seed", "Status", *(MEASURES[v].title for v in values), "Folder"], rows)
