"""Who holds which images and who attacks how: the truth that defenses never see."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from ..agents import Attacker, Attackers
from ..learning.datasets import Dataset
from ..learning.errors import InputError
from ..learning.images import Images
from ..learning.models import Blueprint
from ..learning.seeds import generator
from .scenario import Scenario


@dataclass(frozen=True)
class Agent:
    number: int
    """0 for the defender, then the attackers in order, then the honest agents."""
    rows: Tensor
    """The training images that it contributes."""
    held_out: Tensor
    """Those that it keeps back to be scored on."""
    attacker: Attacker | None

    @property
    def name(self) -> str:
        role = "attacker" if self.attacker else "honest agent"
        return f"{role} {self.number}" if self.number else "the defender"


class Cast:
    """The agents of a scenario. Building it checks everything that depends on the data."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.dataset: Dataset = scenario.data.load()
        classes = len(self.dataset.classes)
        self.blueprint = Blueprint(model=scenario.model, shape=self.dataset.shape, classes=classes)
        self.agents = list(self._deal())
        if not all(len(self.test_images(agent)) for agent in [None, *self.attackers]):
            raise InputError("there are no images to score on; raise protocol.held_out_share")

    @property
    def attackers(self) -> list[Agent]:
        return [agent for agent in self.agents if agent.attacker]

    @cached_property
    def pool_size(self) -> int:
        return sum(len(agent.rows) for agent in self.agents)

    def share(self, agent: Agent) -> Images:
        """The agent's images before any poisoning."""
        return self.dataset.train[agent.rows]

    def contribution(self, agent: Agent) -> Images:
        share = self.share(agent)
        return agent.attacker.contribute(share) if agent.attacker else share

    def test_images(self, agent: Agent | None = None) -> Images:
        """What an agent is scored on, or with no agent, what clean accuracy is measured on."""
        if not self.scenario.protocol.held_out_share:
            return self.dataset.test
        holders = [agent] if agent else self.agents
        return self.dataset.train[torch.cat([holder.held_out for holder in holders])]

    def poisoned_rows(self) -> Tensor:
        """The rows of the pool that carry a trigger."""
        starts = accumulate((len(agent.rows) for agent in self.agents), initial=0)
        rows = [
            start + torch.cat(agent.attacker.poison)
            for start, agent in zip(starts, self.agents, strict=False)
            if agent.attacker
        ]
        return torch.cat(rows) if rows else torch.empty(0, dtype=torch.int64)

    def _deal(self) -> Iterator[Agent]:
        scenario, train = self.scenario, self.dataset.train
        protocol, rng = scenario.protocol, generator(scenario.seed, "shares")
        shares = protocol.partition(train.labels, _sizes(scenario, len(train)), rng)
        splits = [
            rows.tensor_split([round(len(rows) * protocol.held_out_share)]) for rows in shares
        ]
        pool_size = sum(len(rows) for _, rows in splits)
        seats = dict(enumerate(_seats(scenario), start=1))
        for number, (held_out, rows) in enumerate(splits):
            attacker = None
            if number in seats:
                group, member, settings = seats[number]
                try:
                    attacker = settings.enlist(
                        train[rows],
                        classes=self.blueprint.classes,
                        pool_size=pool_size,
                        seed=scenario.seed,
                        group=group,
                        member=member,
                    )
                except InputError as error:
                    raise InputError(f"attackers.{group}: {error}") from None
            yield Agent(number, rows, held_out, attacker)


def _seats(scenario: Scenario) -> Iterator[tuple[int, int, Attackers]]:
    for group, settings in enumerate(scenario.attackers):
        for member in range(settings.count):
            yield group, member, settings


def _sizes(scenario: Scenario, images: int) -> list[int]:
    """The size of each agent's share. Agents with no set share split the rest equally."""
    protocol = scenario.protocol
    others = protocol.honest_agents + sum(group.count for group in scenario.attackers)
    if not others:
        return [images]
    if others > images:
        raise InputError(f"{images} training images are too few for {others} agents")
    shares = [protocol.defender_share, *(settings.share for *_, settings in _seats(scenario))]
    shares += [None] * protocol.honest_agents
    if (claimed := sum(share or 0 for share in shares)) > 1 + 1e-9:
        raise InputError(f"the defender's and the attackers' shares add up to {claimed:g}, above 1")
    sizes = [int((share or 0) * images + 1e-6) for share in shares]
    open_seats = [seat for seat, share in enumerate(shares) if share is None]
    rest = images - sum(sizes)
    for place, seat in enumerate(open_seats):
        sizes[seat] = rest // len(open_seats) + (place < rest % len(open_seats))
    if 0 in sizes[1:]:
        raise InputError(
            f"agent {sizes.index(0, 1)} would get none of the {images} training images"
        )
    return sizes
