"""A game's cells as the runs of a study, which resumes and shares the cache like any other."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ...learning import limits
from ..studies import Preview, preview, study
from ..studies.store import Slot
from .definition import Game
from .facts import read_facts
from .results import CELLS
from .tables import Profile
from .utility import Facts


class Measurer:
    def __init__(self, game: Game, folder: Path, **options: Any) -> None:
        """`options` say where to run, as for a study."""
        self._game, self._folder, self._options = game, folder / CELLS, options
        self._asked: list[Profile] = []
        if game.search == "full":
            runs = len(game.profiles) * len(game.seeds or [0])
            limits.check_limit(runs, limits.RUNS, "runs in the game")
        limits.check_limit(len(game.seeds or [0]), limits.REPEATS, "seeds")

    def preview(self) -> Preview:
        """Of every cell, or for a double oracle, of the row and column that it starts with."""
        game, first = self._game, self._game.profiles[0]
        cross = (
            p for p in game.profiles if p.lineup == first.lineup or p.defender == first.defender
        )
        profiles = game.profiles if game.search == "full" else cross
        return preview(game.study(profiles), out=self._folder, **self._options)

    def __call__(
        self, profiles: Sequence[Profile], on_run: Callable[[str], None] | None = None
    ) -> list[Facts]:
        """The facts of each profile at each seed."""
        self._asked += profiles  # so that the study's own tables cover all that was measured
        done = study(
            self._game.study(self._asked), out=self._folder, on_run=on_run, **self._options
        )
        if failed := done.failed:
            raise RuntimeError(
                f"{len(failed)} of {len(done.runs)} runs failed, and a crash is no win for either "
                f"side, so nothing was solved. The first was {failed[0].name}: {failed[0].cause}. "
                f"See {Slot(done.folder, failed[0].key).log}; the same command tries them again"
            )
        seeds, base, facts = len(done.runs) // len(self._asked), self._game.base_scenario, []
        for place, run in enumerate(done.runs[-seeds * len(profiles) :]):
            if not (result := Slot(done.folder, run.key).result()):
                raise RuntimeError(f"the folder of {run.name} is gone; run the game again")
            facts.append(read_facts(profiles[place // seeds], result, base).replace(key=run.key))
        return facts
