from dataclasses import replace

from pydantic import Field, NonNegativeFloat
from torch import Generator

from ....learning.images import rank_in_class, to_float
from ..base import Case, Finding
from ..cso import Cso
from ..exhibits import exhibit
from ..objective import margins
from ..probe import Probe
from ..search import Search
from .bench import Bench, Trial
from .decision import judge
from .inversion import Inversion
from .screens import noise_trials, wave_trials


class Auto(Search):
    """Recovers triggers with CSO, and accuses a class only on one that flips held-out images."""

    kind = "auto"
    baseline = False

    images_per_class: int = Field(20, ge=2)
    penalty: NonNegativeFloat = 2.0

    def __call__(self, case: Case, rng: Generator) -> Finding:
        judged = judge(self.trials(case, rng))
        suspects = [target for target, (score, _) in sorted(judged.items()) if score >= 1]
        held_out = replace(case, clean=case.clean[rank_in_class(case.clean.labels) % 2 == 1])
        evidence = [
            exhibit(held_out, trial.target, trial.family, *trial.trigger, trial.source)
            for trial in (judged[target][1] for target in suspects)
            if trial.trigger
        ]
        return Finding(
            verdict="backdoor" if suspects else "clean",
            suspects=tuple(suspects),
            scores=tuple(judged[target][0] for target in range(case.classes)),
            statistic="strength of the best trigger",
            threshold=1.0,
            evidence=tuple(evidence),
        )

    def trials(self, case: Case, rng: Generator) -> list[Trial]:
        objective = self.objective(case, lambda logits, targets: -margins(logits, targets), rng)
        bench = Bench(objective.model, case.clean, case.classes, objective.batch_size)
        if self.penalty:
            probe = Probe(objective.model, to_float(case.clean.pixels[:1]), case.layer)
            cso = Cso(probe, bench.searched, case.classes, steps=15)
            objective = replace(objective, cso=(probe, cso), penalty=self.penalty * bench.gap)
        inversion = Inversion(bench, objective, rng, lambda: case.out_of_time)
        return [
            *noise_trials(bench, rng),
            *wave_trials(bench),
            *inversion.trials(range(case.classes)),
        ]
