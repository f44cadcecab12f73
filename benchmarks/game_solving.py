"""How exactly and how fast tables are solved, and how much of one the double oracle measures.

python benchmarks/game_solving.py [regret] [speed] [oracle] [--first-seed N] [--games N]
"""

import argparse
import time
from statistics import median

import numpy as np
from scipy.optimize import linprog

from backfire.simulator.game import PayoffTable, analyse
from backfire.simulator.game.payoffs import Payoffs
from backfire.simulator.game.solvers.equilibria import equilibria
from backfire.simulator.game.solvers.oracle import double_oracle


def regret_of(attacker: np.ndarray, defender: np.ndarray, x: np.ndarray, y: np.ndarray) -> float:
    """Worked out here, and not taken from the solver."""
    assert min(x.min(), y.min()) >= 0 and np.allclose([x.sum(), y.sum()], 1, rtol=0, atol=1e-12)
    return max((attacker @ y).max() - x @ attacker @ y, (x @ defender).max() - x @ defender @ y)


def tied_game(rng: np.random.Generator, largest: int) -> np.ndarray:
    """Payoffs of two to five levels, with repeated rows and columns in every other game."""
    rows, columns = rng.integers(1, largest + 1, 2)
    both = rng.integers(0, rng.integers(2, 6), (2, rows, columns)) / 10
    if rng.random() < 0.4:
        both[1] = -both[0]
    elif rng.random() < 0.5:  # nearly opposed interests leave few pure equilibria
        both[1] -= 3 * both[0]
    if rng.random() < 0.5:
        both = both[:, rng.integers(0, rows, rows)][:, :, rng.integers(0, columns, columns)]
    return both


def regret(seeds: range) -> None:
    for largest in (4, 8, 30):
        regrets, complete = [], 0
        for seed in seeds:
            both = tied_game(np.random.default_rng([seed, largest]), largest)
            found = equilibria(Payoffs.of_matrices(*both))
            regrets += [regret_of(*both, play.attacker, play.defender) for play in found.plays]
            complete += found.complete
        print(
            f"{len(seeds)} tied games up to {largest}x{largest}: {len(regrets)} equilibria, "
            f"largest regret {max(regrets):.1e}; {complete} lists complete"
        )


def speed(seeds: range) -> None:
    kinds = {
        "zero-sum": lambda a, b: (a, -a),
        "general-sum": lambda a, b: (a, b),
        "nearly opposed": lambda a, b: (a, 0.2 * b - a),
        "three levels": lambda a, b: (np.floor(3 * a), np.floor(3 * b) - 3 * np.floor(3 * a)),
    }
    analyse(PayoffTable.of_matrices([[0, 1], [1, 0]]))  # imports
    for name, kind in kinds.items():
        for repeats in (1, 3):
            times, regrets = [], []
            for seed in seeds[:5]:
                both = np.array(kind(*np.random.default_rng(seed).random((2, repeats, 50, 50))))
                started = time.process_time()
                solved = analyse(PayoffTable.of_matrices(*both))
                times.append(time.process_time() - started)
                for each in solved.equilibria:
                    mixes = (np.array([*mix.values()]) for mix in (each.attacker, each.defender))
                    regrets.append(regret_of(*both.mean(1), *mixes))
            print(
                f"50x50, {name}, {repeats} seed(s), every solution: median {median(times):.2f} s, "
                f"longest {max(times):.2f} s; largest regret {max(regrets):.1e}"
            )


def strong_and_weak(rng: np.random.Generator) -> np.ndarray:
    """Each strategy has a strength of its own, and each pairing a smaller twist."""
    return rng.normal(size=(20, 1)) - rng.normal(size=20) + 0.5 * rng.normal(size=(20, 20))


def good_core(rng: np.random.Generator) -> np.ndarray:
    """Three strategies a side that go round in a cycle, and tend to beat all the others."""
    table = rng.random((20, 20))
    table[:3, :3] = 0.5 + 0.2 * (np.roll(np.eye(3), 1, 0) - np.roll(np.eye(3), 1, 1))
    table[:3, 3:], table[3:, :3] = rng.uniform(0.5, 1, (3, 17)), rng.uniform(0, 0.5, (17, 3))
    return table[rng.permutation(20)][:, rng.permutation(20)]


def hidden_core(rng: np.random.Generator) -> np.ndarray:
    """Three a side that beat the others so narrowly that nothing leads to them."""
    table = rng.random((20, 20))
    table[:3, 3:] += 0.52 - table[:3, 3:].mean(0)
    table[3:, :3] += 0.48 - table[3:, :3].mean(1, keepdims=True)
    table[:3, :3] = 0.5 + 0.2 * (np.roll(np.eye(3), 1, 0) - np.roll(np.eye(3), 1, 1))
    return table[rng.permutation(20)][:, rng.permutation(20)]


def value_of(table: np.ndarray) -> float:
    shift = 1 - table.min()
    return 1 / linprog(np.ones(len(table)), -(table + shift).T, -np.ones(len(table.T))).fun - shift


def oracle(seeds: range) -> None:
    for family in (strong_and_weak, good_core, hidden_core):
        shares, errors, supports = [], [], []
        for seed in seeds:
            table, asked = family(np.random.default_rng(seed)), []

            def measure(cells: list, table: np.ndarray = table, asked: list = asked) -> list:
                asked += cells
                return [(table[cell], -table[cell]) for cell in cells]

            play = double_oracle(table.shape, measure).play
            shares.append(len(asked) / table.size)
            errors.append(abs(play.attacker @ table @ play.defender - value_of(table)))
            supports.append(np.count_nonzero(play.attacker))
        print(
            f"20x20, {family.__name__}, supports of {min(supports)} to {max(supports)}: measured a "
            f"median {median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%}), under half in "
            f"{sum(share < 0.5 for share in shares)} of {len(shares)}; "
            f"value off by {max(errors):.0e}"
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (regret, speed, oracle)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--games", type=int, default=100)
    options = parser.parse_args()
    for name in options.parts:
        parts[name](range(options.first_seed, options.first_seed + options.games))
