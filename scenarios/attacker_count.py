"""Does an attack backfire as rivals join? A short form of the `attacker-count` study."""

from backfire.agents import Attackers, RandomBadNet
from backfire.simulator import Scenario, run

base = Scenario.load("three-attackers", {"data.train_images": 20_000, "audit.detectors": []})

for count in (1, 3, 10, 30, 100):
    # Fixing each attacker's poison tells backfiring apart from mere dilution.
    for budget in ({"poison_rate": 0.4}, {"poison_count": 72}):
        attackers = Attackers(count=count, trigger=RandomBadNet(rate=0.4), **budget)
        result = run(base.replace(attackers=[attackers]))
        print(count, budget, f"defender's payoff {result.defender_payoff:.2f}")
