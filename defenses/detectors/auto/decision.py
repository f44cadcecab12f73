"""From the margins of each class's best triggers to a score that is 1 at the threshold."""

from collections.abc import Sequence
from statistics import median_low

from .bench import Family, Trial

THRESHOLDS: dict[Family, float] = {
    "noise": 0.25,
    "wave": 0.5,
    "patch": 0.7,
    "blend": 0.7,
    "pair": 1.1,
}
DOUBT = 0.75
_SPILL = 0.2


def judge(trials: Sequence[Trial]) -> dict[int, tuple[float, Trial]]:
    """Each class's score, and the trial that earned it."""
    verdicts: dict[int, tuple[float, Trial]] = {}
    for trial in trials:
        peers = [t.margin for t in trials if t.family == trial.family and t.target != trial.target]
        bar = THRESHOLDS[trial.family] + 0.5 * median_low(peers or [0]) * (
            trial.family not in ("noise", "wave")
        )
        if trial.family in ("patch", "pair", "blend"):
            bar += _SPILL * max([0, *peers])
        score = (1 + trial.margin) / (1 + bar)
        if trial.target not in verdicts or score > verdicts[trial.target][0]:
            verdicts[trial.target] = score, trial
    return verdicts
