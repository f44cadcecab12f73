"""From the trials' margins to a score for each class, which is 1 at the threshold.

A trial's reach is its margin plus one: the gaps by which the trigger moves an image. To count, it
must be well past flipping and, if it was searched for, far beyond the typical class's.
"""

from collections.abc import Iterable, Sequence
from statistics import median
from typing import NamedTuple

from .bench import Family, Trial

DOUBT = 0.92
"""From this score up to 1, the evidence is too thin to accuse and too strong to ignore."""

_LEAST_REACH: dict[Family, float] = {
    "patch": 1.45,
    "pair patch": 1.3,
    "blend": 1.45,
    "noise": 1.25,
    "pair noise": 1.35,
    "rival noise": 1.0,
    "wave": 1.45,
}
_PEERS: dict[Family, Family] = {"patch": "patch", "pair patch": "patch", "blend": "blend"}
"""For each searched family, the family that shows how easily this model is fooled."""
_TIMES_TYPICAL = 2.6
_SPILL = 0.15
"""A backdoor's features lend themselves to other classes: this share of its margin."""
_OVER_REFERENCES = 0.6

Reaches = dict[Family, dict[int, float]]


class Judged(NamedTuple):
    score: float
    trial: Trial


def judge(
    trials: Sequence[Trial], references: Iterable[Trial] = (), *, familiar: bool = True
) -> dict[int, Judged]:
    """Each class's best score. `references` are the same trials on models known to be clean.

    Clean models of a `familiar` kind have a known limit, so any number of classes can stand out.
    """
    reaches, natural = _reaches(trials), _reaches(references)
    judged: dict[int, Judged] = {}
    for trial in sorted(trials, key=lambda trial: trial.family == "rival noise"):
        # One planted class and two that attract noise by nature would pass for three rivals.
        if trial.family == "rival noise" and any(
            score >= 1 and other.family != trial.family for score, other in judged.values()
        ):
            break
        score = (1 + trial.margin) / _bar(trial, reaches, natural, familiar)
        if trial.target not in judged or score > judged[trial.target].score:
            judged[trial.target] = Judged(score, trial)
    return judged


def _bar(trial: Trial, reaches: Reaches, natural: Reaches, familiar: bool) -> float:
    family, target = trial.family, trial.target
    bar = _LEAST_REACH[family]
    known = natural.get(family, {}).get(target)
    if family not in _PEERS:
        return bar if known is None else max(1.1, known + _OVER_REFERENCES / 2)
    peers = [reach for peer, reach in reaches[_PEERS[family]].items() if peer != target] or [1.0]
    typical = min(median(peers), 1.0) if familiar else median(peers)
    standing_out = _TIMES_TYPICAL * typical if known is None else known + _OVER_REFERENCES
    return max(bar, standing_out) + _SPILL * max(0, max(peers) - 1)


def _reaches(trials: Iterable[Trial]) -> Reaches:
    """The longest of each family and class."""
    reaches: Reaches = {}
    for trial in sorted(trials, key=lambda trial: trial.margin):
        reaches.setdefault(trial.family, {})[trial.target] = 1 + trial.margin
    return reaches
