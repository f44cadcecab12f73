"""A study's `report.html`."""

from pathlib import Path

from ..simulator.studies import StudyResult
from ..simulator.studies.detection import detection_sheet
from ..simulator.studies.intervals import estimate
from ..simulator.studies.tables import mean_sheets
from . import study_figures, study_text
from .pages import write_page


def write(result: StudyResult, path: Path) -> Path:
    runs, layout = result.runs, result.table
    charts = {
        value: study_figures.means(runs, layout, value)
        for value in layout.values
        if result.axes and estimate(runs, value)
    }
    sheets = mean_sheets(runs, layout)
    shown = [[value] for value in layout.values] if layout.columns else [layout.values]
    return write_page(
        path,
        "study.html",
        result=result,
        text=study_text,
        sections=[
            (sheet, {value: charts[value] for value in values if value in charts})
            for sheet, values in zip(sheets, shown, strict=False)
        ],
        detection=detection_sheet(runs, layout),
        hardware=sorted({run.hardware for run in runs if run.finished}),
    )
