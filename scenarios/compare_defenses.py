"""Every defense against 3 and 10 attackers. A short form of the `defenses` study."""

from backfire.defenses import Defense
from backfire.simulator import Scenario, Study, study

base = Scenario.load("three-attackers", {"data.train_images": 20_000, "audit.detectors": []})
grid = {"defense": list(Defense.built_in()), "attackers.0.count": [3, 10]}
table = {"rows": "defense", "columns": "attackers.0.count", "values": ["asr", "clean_accuracy"]}

print(study(Study(base=base, seeds=[0], grid=grid, table=table)).to_markdown())
