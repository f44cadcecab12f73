"""Equilibria as the roots of equations, which works for any number of rivals."""

import numpy as np

from ..payoffs import Floats, Payoffs, Play, as_mix

_STEPS = 12


def refined(game: Payoffs, play: Play) -> Play | None:
    """An equilibrium near `play` that uses no other strategies, if Newton's method finds one."""
    if play.lineup is not None or np.count_nonzero(np.r_[play.attacker, play.defender]) == 2:
        return play if game.is_equilibrium(play) else None
    game, mixes = game.scaled, np.r_[play.attacker, play.defender]
    used, sides = mixes > 0, _sides(game)
    for _ in range(_STEPS):
        earned, slopes = _options(game, mixes)
        system = np.block([[slopes, -sides], [sides.T, np.zeros((2, 2))]])
        kept = np.r_[used, True, True]
        values = (mixes * earned) @ sides
        error = np.r_[earned - sides @ values, mixes @ sides - 1][kept]
        if np.abs(error).max() < 1e-15 * len(error) or np.abs(mixes).max() > 10:
            break
        mixes[used] -= np.linalg.lstsq(system[kept][:, kept], error)[0][:-2]
    return next(filter(game.is_equilibrium, filter(None, (_as_play(game, mixes), play))), None)


def root_from(game: Payoffs, start: Play) -> Play | None:
    """Where a search ends that wants each strategy either unplayed or a best reply.

    Fischer and Burmeister's function a + b - |(a, b)| is zero just where a, b >= 0 and ab = 0.
    """
    from scipy.optimize import least_squares

    game, sides = game.scaled, _sides(game)

    def error(point: Floats) -> Floats:
        mixes = point[:-2]
        losses = sides @ point[-2:] - _options(game, mixes, slopes=False)[0]
        return np.r_[mixes + losses - np.hypot(mixes, losses), mixes @ sides - 1]

    def jacobian(point: Floats) -> Floats:
        earned, slopes = _options(game, mixes := point[:-2])
        losses = sides @ point[-2:] - earned
        by_mix, by_loss = 1 - np.array([mixes, losses]) / (np.hypot(mixes, losses) + 1e-300)
        top = np.c_[np.diag(by_mix) - by_loss[:, None] * slopes, by_loss[:, None] * sides]
        return np.r_[top, np.c_[sides.T, np.zeros((2, 2))]]

    first = np.r_[start.attacker, start.defender, game.values(start)]
    ended = least_squares(error, first, jacobian, method="lm", max_nfev=60)  # pyright: ignore[reportArgumentType]
    return _as_play(game, np.where(ended.x > 1e-6, ended.x, 0)[:-2])


def _sides(game: Payoffs) -> Floats:
    """For each strategy, the attackers' first, whose it is: [strategies, 2]."""
    return np.eye(2).repeat(game.shape, 0)


def _options(game: Payoffs, mixes: Floats, *, slopes: bool = True) -> tuple[Floats, Floats]:
    """What each strategy earns against both mixes, and how that moves with them."""
    count = len(game.attacker)
    attack, defense = mixes[:count], mixes[count:]
    facing, others = game.attacker @ defense, game.others.chances(attack)
    earned = np.concatenate([facing @ others, game.lineups.chances(attack) @ game.defender])
    moves = np.zeros((len(mixes), len(mixes)))
    if slopes:
        moves[:count, :count] = facing @ game.others.slopes(attack)
        moves[:count, count:] = others @ game.attacker
        moves[count:, :count] = game.defender.T @ game.lineups.slopes(attack)
    return earned, moves


def _as_play(game: Payoffs, mixes: Floats) -> Play | None:
    attack, defense = np.split(mixes, [len(game.attacker)])
    return Play(as_mix(attack), as_mix(defense)) if attack.max() > 0 < defense.max() else None
