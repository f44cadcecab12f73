"""What solving a table yields, by name and ready to store."""

from typing import Literal

from ...learning.settings import Settings
from .tables import Profile

Mix = dict[str, float]
Side = Literal["attacker", "defender"]


class Confidence(Settings):
    """How a solution fares in tables that are made by drawing the seeds again, with replacement."""

    attacker_payoff: tuple[float, float]
    """The middle 95%."""
    defender_payoff: tuple[float, float]
    regret: float
    """Its regret stays under this in 95% of them."""
    stability: float | None = None
    """The share of them that have such a solution on the same strategies."""


class Solution(Settings):
    attacker: Mix
    """Every strategy's probability. Each rival draws from it by itself."""
    defender: Mix
    lineup: tuple[str, ...] | None = None
    """Set where rivals play unlike pure strategies; `attacker` then holds their shares."""
    attacker_payoff: float
    defender_payoff: float
    regret: float
    """The most that any one player gains by changing its strategy alone."""
    attacker_regret: float
    defender_regret: float
    faulty: float = 0.0
    """The chance that this play ends in a model that is of no use."""
    confidence: Confidence | None = None
    """None with one seed."""

    @property
    def pure(self) -> bool:
        return len(played(self.defender)) == 1 and bool(
            self.lineup or len(played(self.attacker)) == 1
        )


class Dominated(Settings):
    side: Side
    strategy: str
    by: Mix
    strictly: bool
    """If not, `by` is never worse and sometimes better."""
    margin: float
    """The least that `by` earns above it."""
    round: int
    """From 2 on, it is dominated only once those of earlier rounds are gone."""
    stability: float | None = None
    """The share of the bootstrap's tables in which `by` dominates it."""


class BestResponses(Settings):
    attacker: dict[str, tuple[str, ...]]
    """To each defense. For rivals, the lineups that none of them would leave."""
    defender: dict[str, tuple[str, ...]]
    """To each attack or lineup."""


class Dynamics(Settings):
    """Replicator dynamics from even mixes: a strategy spreads as it beats its side's mean."""

    times: tuple[float, ...]
    attacker: dict[str, tuple[float, ...]]
    """Each strategy's share at those times."""
    defender: dict[str, tuple[float, ...]]
    settled: bool
    outcome: Solution
    """Where the shares ended if they settled, and otherwise their mean over time."""


class Rivalry(Settings):
    """The rivals' equilibrium that is worst for the defender, against that of a coalition."""

    coalition: Solution
    """Of the game in which the attackers pick a lineup together and share what it earns."""
    cost: float
    """What an attacker earns in the coalition, less what it earns as a rival."""
    interval: tuple[float, float] | None = None
    """The middle 95% of the cost, by the bootstrap."""


class Solutions(Settings):
    equilibria: tuple[Solution, ...]
    """Nash equilibria, with the worst for the defender first."""
    complete: bool
    """Whether every equilibrium is listed, or in a table with ties, is a blend of listed ones."""
    zero_sum: bool
    maximin: Solution
    """The defender's mix whose worst case is best, and that worst case."""
    stackelberg: Solution | None
    """The best mix to announce to attackers who then reply, and break ties in the defender's
    favour. None if no announcement lets rivals settle on a lineup."""
    dominated: tuple[Dominated, ...]
    best_responses: BestResponses
    sinks: tuple[tuple[Profile, ...], ...] | None
    """The sets of profiles that best responses never leave. None if the graph is too large."""
    dynamics: Dynamics
    rivalry: Rivalry | None = None


def played(mix: Mix) -> Mix:
    """The strategies that a mix uses, the likeliest first."""
    return {name: mix[name] for name in sorted(mix, key=lambda name: -mix[name]) if mix[name]}
