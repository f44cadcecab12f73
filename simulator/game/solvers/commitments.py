"""What the defender gets by choosing first. Both answers are linear programs."""

from typing import Any, NamedTuple

import numpy as np

from ..payoffs import TIE, Floats, Payoffs, Play, as_mix

_TOLERANCES = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}


class Saddle(NamedTuple):
    own: Floats
    opponent: Floats
    value: float


def saddle(earned: Floats) -> Saddle:
    """The mix of rows whose worst column is best, and the mix of columns that holds it to that."""
    rows, columns = earned.shape
    value = np.append(np.zeros(rows), 1)
    found = _over_mixes(value, np.c_[-earned.T, np.ones(columns)], rows)
    if not found.success:
        raise RuntimeError(f"a linear program failed: {found.message}")
    own = as_mix(found.x[:rows])
    return Saddle(own, as_mix(-found.ineqlin.marginals), float((own @ earned).min()))


def maximin(payoffs: Payoffs) -> Play:
    """With the attack that hurts the defender most, whatever it earns the attackers."""
    earned = payoffs.scaled.defender
    defender, attacker, _ = saddle(earned.T)
    if payoffs.rivals == 1:
        return Play(attacker, defender)
    return payoffs.pure(int((earned @ defender).argmin()), defender)


def stackelberg(payoffs: Payoffs) -> Play | None:
    """For each lineup, the best mix under which no attacker leaves it; then the best of those."""
    game, best, most = payoffs.scaled, None, -np.inf
    bounds = game.defender.max(1)
    for lineup in np.argsort(-bounds, kind="stable").tolist():
        if bounds[lineup] <= most + TIE:
            break
        gains = [
            game.attacker[:, faced] - game.attacker[own, faced] for own, faced in game.seats(lineup)
        ]
        found = _over_mixes(game.defender[lineup], np.concatenate(gains), game.shape[1])
        if found.success and -found.fun > most + TIE:
            best, most = game.pure(lineup, as_mix(found.x)), -found.fun
    return best


def _over_mixes(objective: Floats, nonpositive: Floats, size: int) -> Any:
    """Maximise over variables of which the first `size` are a mix and the rest are free."""
    from scipy.optimize import linprog

    in_mix = np.arange(len(objective)) < size
    bounds = [(0 if each else None, None) for each in in_mix]
    zeros, total = np.zeros(len(nonpositive)), in_mix[None].astype(float)
    options = _TOLERANCES | {"presolve": False}  # a dense table leaves it nothing to remove
    return linprog(-objective, nonpositive, zeros, total, [1], bounds, options=options)
