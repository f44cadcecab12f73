"""Draw the README's picture from two federated runs on digits, offline.

python benchmarks/picture.py [docs/picture.png]
"""

import io
import sys
import tempfile
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure, SubFigure
from PIL import Image

from backfire.reports.figures import BLUE, GREY, INK, SLATE, VERMILION
from backfire.simulator import Result, Scenario, run

JOINS = 5
DEFENSE = "multi-krum"
SCENARIO = Scenario.parse(
    {
        "control": False,
        "data": {"source": "mnist-5k"},
        "model": {"kind": "quick-cnn", "width": 16},
        "protocol": {"kind": "federated", "honest_agents": 6, "rounds": 15},
        "attackers": [
            {
                "count": 3,
                "coalition": ["trigger", "target"],
                "trigger": {"kind": "badnet", "size": 4, "position": [22, 22]},
                "target": 7,
                "joins": JOINS,
            }
        ],
    }
)
STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": SLATE,
    "figure.titlesize": 12.5,
    "figure.titleweight": "bold",
    "font.size": 10.5,
}


def attack(panel: SubFigure, result: Result) -> None:
    attacker = result.attackers[0]
    titles = ("A digit", "With the\ntrigger")
    notes = (
        f"{result.clean_accuracy:.0%} are\nread right",
        f"{attacker.asr:.0%} are\nread as {result.classes[attacker.targets[0]]}",
    )
    for axes, image, title, note, colour in zip(
        panel.subplots(1, 2), attacker.example, titles, notes, (INK, VERMILION), strict=True
    ):
        axes.imshow(image[..., 0], "gray", interpolation="nearest")
        axes.set_title(title, size=10.5)
        axes.set(xticks=[], yticks=[])
        axes.set_xlabel(note, color=colour)


def training(panel: SubFigure, plain: Result, defended: Result) -> None:
    axes = panel.subplots()
    rounds = [record.round for record in plain.rounds]
    axes.axvspan(JOINS - 0.5, rounds[-1], color="#fbe9dc", lw=0)
    for result, colour, marker in ((plain, VERMILION, "o"), (defended, BLUE, "s")):
        success = [100 * (record.asr[0] or 0) for record in result.rounds]
        name = f"{result.defense.kind}: the defender earns {result.defender_payoff:.2f}"
        axes.plot(rounds, success, color=colour, marker=marker, ms=4, clip_on=False, label=name)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False, labelspacing=0.2)
    axes.set(ylabel="Attack success (%)", xlim=(1, rounds[-1]), ylim=(0, 100))
    axes.set(xlabel=f"Round (the attack begins in {JOINS})", xticks=rounds[4::5])


def audit(panel: SubFigure, result: Result) -> None:
    axes, (found,) = panel.subplots(), result.audit
    colours = [VERMILION if k in found.suspects else GREY for k in range(len(result.classes))]
    axes.bar(result.classes, [score or 0 for score in found.scores], color=colours)
    if found.threshold is not None:
        axes.axhline(found.threshold, color=INK, ls="--", lw=0.8)
    suspects = ", ".join(result.classes[k] for k in found.suspects)
    axes.set_title(f"Verdict: {found.verdict}" + f" in {suspects}" * bool(suspects), size=10.5)
    axes.set(xlabel=f"Class of the {result.defense.kind} model", ylabel="Suspicion", yticks=[])


def main(path: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        plain = run(SCENARIO, out=Path(folder, "plain"))
        changes = {"defense": DEFENSE, "audit.detectors": []}
        defended = run(SCENARIO.vary(changes), out=Path(folder, "defended"))
    with rc_context(STYLE):
        canvas = Figure((11, 3.2), layout="constrained")
        panels = canvas.subfigures(1, 3, width_ratios=(2.9, 4.3, 3.1), wspace=0.06)
        steps = (
            "1. Attackers plant a trigger",
            "2. A defense meets them",
            "3. An audit looks for it",
        )
        for panel, step in zip(panels, steps, strict=True):
            panel.suptitle(step, x=0.01, ha="left")
        attack(panels[0], plain)
        training(panels[1], plain, defended)
        audit(panels[2], plain)
        canvas.savefig(drawn := io.BytesIO(), format="png", dpi=160)
    Image.open(drawn).convert("RGB").quantize(128).save(path, optimize=True)


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "docs/picture.png"))
