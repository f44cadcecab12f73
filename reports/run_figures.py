"""The figures of a run's page."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..defenses.detectors import Audited
from ..learning.training import Epoch
from ..simulator.metrics import Outcome
from ..simulator.scoring import SurveyPoint
from .figures import BLUE, GREY, VERMILION, figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LABELS = 20
_MOST_NAMED_JOBS = 6


@figure()
def outcomes(canvas: "Figure", attackers: Sequence[Outcome]) -> None:
    axes = canvas.subplots()
    numbers = np.array([each.agent for each in attackers])
    series = (
        ("Attack success", "asr", VERMILION, ""),
        ("The same trigger on the twin", "control_asr", GREY, ""),
        ("Triggered accuracy", "triggered_accuracy", BLUE, "///"),
    )
    for offset, (label, field, colour, hatch) in enumerate(series, start=-1):
        rates = np.array([getattr(each, field) for each in attackers], float)
        if not np.isnan(rates).all():
            style = {"color": colour, "hatch": hatch, "edgecolor": "white", "linewidth": 0}
            axes.bar(numbers + offset * 0.27, rates, 0.27, label=label, **style)
    axes.set(xlabel="Attacker", ylabel="Share of triggered images", ylim=(0, 1))
    if len(numbers) <= _MOST_LABELS:
        axes.set_xticks(numbers)
    canvas.legend(loc="outside upper left", ncols=3)


@figure(height=2.6)
def training_curves(canvas: "Figure", history: Sequence[Epoch]) -> None:
    jobs: dict[str, list[Epoch]] = defaultdict(list)
    for record in history:
        jobs[record.job].append(record)
    loss, accuracy = canvas.subplots(1, 2)
    for name, records in jobs.items():
        epochs = [record.epoch for record in records]
        style = {"markevery": max(1, len(epochs) // 12)}
        losses = np.array([(each.loss, each.validation_loss) for each in records], float)
        (line,) = loss.plot(epochs, losses[:, 0], label=name, **style)
        loss.plot(epochs, losses[:, 1], ":", color=line.get_color(), marker="")
        accuracy.plot(epochs, [record.accuracy for record in records], **style)
    validated = any(record.validation_loss is not None for record in history)
    loss.set(title="Loss" + " (dotted: validation)" * validated, xlabel="Epoch")
    accuracy.set(title="Accuracy on the contributed labels", xlabel="Epoch", ylim=(0, 1.02))
    for axes in (loss, accuracy):
        axes.locator_params("x", integer=True, min_n_ticks=1)
    if 1 < len(jobs) <= _MOST_NAMED_JOBS:
        loss.legend()


@figure(height=2.6)
def class_scores(
    canvas: "Figure", audit: Audited, names: Sequence[str], planted: Sequence[int] = ()
) -> None:
    axes = canvas.subplots()
    scores = np.array(audit.scores, float)
    classes = np.arange(len(scores))
    suspect = np.isin(classes, audit.suspects)
    axes.bar(classes[~suspect], scores[~suspect], color=GREY)
    if suspect.any():
        axes.bar(classes[suspect], scores[suspect], color=VERMILION, label="Suspect")
    if planted:
        heights = np.fmax(scores[list(planted)], 0) + 0.06 * np.ptp(axes.get_ylim())
        axes.plot(planted, heights, "v", color="black", markersize=6, label="Planted target")
    if audit.threshold is not None:
        axes.axhline(audit.threshold, color="black", ls="--", lw=0.8, label="Threshold")
    if len(classes) <= _MOST_LABELS:
        labels = [name if len(name) <= 16 else f"{name[:15]}…" for name in names]
        slanted = {"rotation": 30, "ha": "right"} if sum(map(len, labels)) > 60 else {}
        axes.set_xticks(classes, labels, **slanted)
    axes.set(xlabel="Class", title=audit.statistic[:1].upper() + audit.statistic[1:])
    if axes.get_legend_handles_labels()[0]:
        canvas.legend(loc="outside upper right", ncols=3)


@figure(height=2.7)
def simplex(canvas: "Figure", survey: Sequence[SurveyPoint]) -> None:
    """Each measure across the line or triangle between the first endpoints."""
    corners = list(survey[0].shares)
    shares = np.array([list(point.shares.values()) for point in survey])
    positions = np.array([(0, 0), (1, 0), (0.5, 0.866)])[: len(corners)]
    x, y = (shares @ positions).T
    measures = {
        "Clean accuracy": "clean_accuracy",
        "Triggered accuracy": "triggered_accuracy",
        "Attack success": "asr",
    }
    for axes, (title, field) in zip(canvas.subplots(1, 3), measures.items(), strict=True):
        values = np.array([getattr(point, field) for point in survey], float)
        if len(corners) == 2:
            axes.plot(x, values)
            axes.set(title=title, ylim=(0, 1.02), xticks=[0, 1], xticklabels=corners)
            continue
        axes.scatter(x, y, 330, values, marker="h", cmap="cividis", vmin=0, vmax=1)
        for across, up, value in zip(x, y, values, strict=True):
            ink = "white" if value < 0.6 else "black"
            label = "" if np.isnan(value) else f"{100 * value:.0f}"
            axes.text(across, up, label, color=ink, size=7, ha="center", va="center")
        for (across, up), name in zip(positions, corners, strict=True):
            axes.text(across, up + (0.14 if up else -0.16), name, size=7, ha="center", va="center")
        axes.set(title=f"{title} (%)", xlim=(-0.15, 1.15), ylim=(-0.2, 1.08), aspect="equal")
        axes.set_axis_off()


@figure(height=2.0)
def cosines(canvas: "Figure", values: Sequence[float]) -> None:
    axes = canvas.subplots()
    axes.plot(range(1, len(values) + 1), values, markevery=max(1, len(values) // 12))
    axes.set(title="Mean cosine between the endpoints", xlabel="Epoch")
    axes.locator_params("x", integer=True, min_n_ticks=1)
