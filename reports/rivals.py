"""The interference graph in a sentence, a table and a figure."""

import io
from typing import TYPE_CHECKING

import numpy as np

from ..simulator.results import Result
from .figures import BLUE, INK, SLATE, arrow, figure, label, name_columns
from .tables import Table, listed, percent

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from networkx import DiGraph

MOST_NODES = 12
_MOST_NUMBERED_ARROWS = 10
_MOST_NAMES = 20


def sentence(graph: "DiGraph") -> str:
    if not graph.edges:
        if len({targets for _, targets in graph.nodes(data="targets")}) == 1:
            return "The attackers share their target, so none can divert another."
        return "No trigger lands on a rival's target more than chance explains."
    diverted = sum(1 for node in graph if graph.succ[node])
    start, end, edge = max(graph.edges(data=True), key=lambda each: each[2]["share"])
    owners = f"attacker {end}" if edge["claimants"] == 1 else f"{edge['claimants']} others"
    return (
        f"{diverted} of {len(graph)} triggers land{'s' * (diverted == 1)} on a rival's target. "
        f"Attacker {start}'s sends {percent(edge['share'])} of images to that of {owners}."
    )


def table(graph: "DiGraph", result: Result) -> Table:
    """A row for each trigger and class, the strongest first."""
    rivals: dict[tuple[float, float, int, int], list[str]] = {}
    for start, end, edge in graph.edges(data=True):
        landing = edge["share"], edge["chance"], start, edge["target_class"]
        rivals.setdefault(landing, []).append(str(end))
    rows = [
        [f"attacker {start}", result.classes[target], listed(ends, 6), *map(percent, rates)]
        for (*rates, start, target), ends in sorted(rivals.items(), reverse=True)
    ]
    return Table(["Trigger of", "Lands on", "Target of", "Images", "By chance"], rows)


def graphml(graph: "DiGraph") -> bytes:
    from networkx import write_graphml_xml

    write_graphml_xml(graph, file := io.BytesIO())
    return file.getvalue()


@figure(height=3.2)
def network(canvas: "Figure", graph: "DiGraph", result: Result) -> None:
    """Attackers on a ring, with those of one target side by side."""
    ring = sorted(result.attackers, key=lambda each: each.targets)
    angles = np.pi - 2 * np.pi * np.arange(len(ring)) / len(ring)
    places = {
        each.agent: np.array([np.cos(a), np.sin(a)]) for each, a in zip(ring, angles, strict=True)
    }
    reach = max(abs(y) for _, y in places.values()) + 0.55
    canvas.set_figheight(2.1 * reach)
    axes = canvas.add_axes((0, 0, 1, 1), xlim=(-2.38, 2.38), ylim=(-reach, reach))
    axes.set_axis_off()
    for each in ring:
        (x, y), success = places[each.agent], each.asr or 0
        axes.plot(x, y, "o", ms=21, mfc=str(1 - 0.85 * success), mec=INK)
        ink = "white" if success > 0.55 else INK
        axes.text(x, y, str(each.agent), color=ink, ha="center", va="center_baseline")
        aim = f"{len(each.targets)} classes" if each.target is None else result.classes[each.target]
        side = "center" if abs(x) < 0.2 else "left" if x > 0 else "right"
        out = 1.32 if side == "center" else 1.22
        text = f"to {label(aim, 14)}\n{success:.0%}"
        axes.text(out * x, out * y, text, ha=side, va="center")
    for start, end, share in graph.edges(data="share"):
        a, b, bend = places[start], places[end], 0.16
        arrow(axes, a, b, bend=bend, color=BLUE, lw=0.6 + 3 * share, shrinkA=12, shrinkB=13)
        if len(graph.edges) <= _MOST_NUMBERED_ARROWS:
            (dx, dy), t = b - a, 0.4  # short of the middle, where arrows cross
            x, y = a + t * (b - a) + 2 * t * (1 - t) * bend * np.array([dy, -dx])
            box = {"fc": "white", "lw": 0, "pad": 1}
            axes.text(x, y, f"{share:.0%}", color=BLUE, ha="center", va="center", bbox=box)


@figure(height=3.8)
def matrix(canvas: "Figure", result: Result) -> None:
    """Where each trigger lands, among the classes that anyone aims at."""
    attackers = sorted(result.attackers, key=lambda each: each.targets)
    targets = sorted({target for each in attackers for target in each.targets})
    column = {target: index for index, target in enumerate(targets)}
    axes = canvas.subplots()
    shares = 100 * np.array([each.landings for each in attackers])[:, targets]
    image = axes.imshow(shares, "Blues", vmin=0, vmax=100, aspect="auto", interpolation="none")
    own = [(column[target], row) for row, each in enumerate(attackers) for target in each.targets]
    size = min(4.0, 200 / max(shares.shape))
    axes.plot(*np.transpose(own), "o", ms=size, mfc="white", mec=SLATE, mew=0.4)
    named = targets[:: -(-len(targets) // _MOST_NAMES)]
    name_columns(axes, {column[target]: result.classes[target] for target in named})
    rows = range(0, len(attackers), -(-len(attackers) // _MOST_NAMES))
    axes.set_yticks(rows, [str(attackers[row].agent) for row in rows])
    axes.set(xlabel="Class that the images go to", ylabel="Attacker, in the order of targets")
    canvas.colorbar(image, label="Triggered images (%)", aspect=30)
