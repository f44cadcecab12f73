"""A game's `report.html`."""

from pathlib import Path

import tomli_w

from ..simulator.game import GameResult
from . import game_figures, game_grid, game_text
from .pages import write_page
from .threat import threat_model

# Past this, drawing would take longer than solving, so only the best responses are drawn.
_MOST_CELLS = 1_000


def write(result: GameResult, path: Path) -> None:
    base = result.settings and result.settings["base"]
    threat = {"The game": game_text.threat_model(result)}
    if base:
        # The strategies replace the base scenario's attackers and defense.
        terms = threat_model([base]).items()
        threat |= {term: each for term, each in terms if term not in ("Attackers", "Defense")}
    write_page(
        path,
        "game.html",
        result=result,
        text=game_text,
        figures=game_figures,
        tiles=game_grid.tiles(result),
        grid=game_grid.grid(result),
        solutions=game_grid.solutions(result),
        mix=game_grid.mix_table(result.equilibria[0]),
        large=len(result.table.profiles) > _MOST_CELLS,
        threat=threat,
        base=base and tomli_w.dumps(base),
    )
