"""Learners who see only their own rewards find the value of a zero-sum game.

python scenarios/learners.py [TABLE.csv | SOLVED_GAME_FOLDER] [--steps 50000] [--seed 0]
"""

import argparse

import numpy as np

from backfire.simulator.game import PayoffTable, analyse
from backfire.simulator.game.env import TableEnv, parallel_env

# Made-up success rates: each defense stops one attack, so both sides must mix.
EXAMPLE = PayoffTable.of_matrices(
    [[0.1, 0.9, 0.6], [0.8, 0.2, 0.5], [0.5, 0.7, 0.1]],
    attackers=["scaled", "bounded", "distributed"],
    defenders=["clip", "vote", "cluster"],
)


class Exp3:
    """Exponential weights over losses estimated from its own plays (Auer et al., 2002)."""

    def __init__(self, actions: int, payoffs: np.ndarray, rng: np.random.Generator) -> None:
        self.best, self.spread = payoffs.max(), np.ptp(payoffs) or 1.0
        self.losses, self.plays, self.rng = np.zeros(actions), np.zeros(actions), rng

    def choose(self) -> int:
        rate = np.sqrt(2 * np.log(len(self.plays)) / (len(self.plays) * (self.plays.sum() + 1)))
        weights = np.exp(rate * (self.losses.min() - self.losses))
        self.action = int(np.argmax(weights / self.rng.exponential(size=len(weights))))
        # The added term keeps one unlikely loss from ruling a strategy out for good (Neu, 2015).
        self.chance = weights[self.action] / weights.sum() + rate / 2
        self.plays[self.action] += 1
        return self.action

    def learn(self, reward: float) -> None:
        self.losses[self.action] += (self.best - reward) / self.spread / self.chance


def average_play(table: PayoffTable, steps: int, seed: int) -> list[np.ndarray]:
    """How often each attacker, and then the defender, played each strategy."""
    env, rng = TableEnv(table, max_cycles=steps), np.random.default_rng([seed, 1])
    gains = np.array([gain for cell in table.cells for gain in cell.attacker_payoffs.values()])
    payoffs = [gains] * table.rivals + [np.array([cell.defender_payoff for cell in table.cells])]
    learners = {
        agent: Exp3(env.action_space(agent).n, own, rng)
        for agent, own in zip(env.possible_agents, payoffs, strict=True)
    }
    env.reset(seed=seed)
    while env.agents:
        _, rewards, *_ = env.step({agent: each.choose() for agent, each in learners.items()})
        for agent, reward in rewards.items():
            learners[agent].learn(reward)
    return [each.plays / steps for each in learners.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", default=EXAMPLE)
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    env = parallel_env(options.table)
    if not isinstance(env, TableEnv) or env.table.rivals > 1:
        parser.error("give the table, or the solved folder, of a game with two sides")
    table, solved = env.table, analyse(env.table)
    attack, defense = average_play(table, options.steps, options.seed)
    for names, mix in ((table.attackers, attack), (table.defenders, defense)):
        print(", ".join(f"{name} {share:.2f}" for name, share in zip(names, mix, strict=True)))
    print(f"average play pays the attacker {attack @ table.means.coalition @ defense:.3f}")
    print(f"the computed equilibrium pays it {solved.equilibria[0].attacker_payoff:.3f}")
    if not solved.zero_sum:
        print("this table is not zero-sum, so the two need not agree")


if __name__ == "__main__":
    main()
