"""Defenses in which the defender plants triggers of its own, in its own share."""

from typing import Annotated

import torch
from pydantic import Field, PositiveInt

from ...agents.triggers import RandomBadNet, Scene, Trigger
from ...agents.triggers.base import stamp_pixels
from ...learning.errors import InputError
from ...learning.images import Images
from ...learning.training import Job
from .base import Defense, Pool, Prerequisite, Train
from .defended import Defended

Share = Annotated[float, Field(gt=0, le=1)]


class _SelfPoisoning(Defense):
    triggers: PositiveInt = 1
    trigger: Trigger = RandomBadNet()
    """The family that each of its triggers is drawn from."""
    share: Share = 1.0
    poison_rate: Share = 1.0
    relabel: bool = False

    @property
    def needs(self) -> set[Prerequisite]:
        return {"trusted rows"}

    def check_share(self, trusted: int, classes: int) -> None:
        if not self._count(trusted):
            raise InputError(f"{self.name} would stamp none of the defender's {trusted} images")

    def fit(self, pool: Pool, train: Train) -> Defended:
        own, rng = pool.trusted_rows(), pool.generator("own triggers")
        self.check_share(len(own), pool.blueprint.classes)
        count = self._count(len(own))
        rows = own[torch.randperm(len(own), generator=rng)[:count]]
        groups = rows.tensor_split(min(self.triggers, count))
        stamped = Images.join(self._stamped(pool.images[group], pool, rng) for group in groups)
        job = Job(rows=pool.rows_except(rows), extra=stamped)
        return pool.serve(*train([job]), details={"triggers": len(groups), "stamped_images": count})

    def _count(self, trusted: int) -> int:
        return round(trusted * self.share * self.poison_rate)

    def _stamped(self, images: Images, pool: Pool, rng: torch.Generator) -> Images:
        classes = pool.blueprint.classes
        target = int(torch.randint(classes, (), generator=rng))
        stamp = self.trigger(Scene(images, classes, target), rng)
        labels = torch.full_like(images.labels, target) if self.relabel else images.labels
        return Images(pixels=stamp_pixels(stamp.poison, images.pixels, rng), labels=labels)


class AgentAugmentation(_SelfPoisoning):
    """Simulate many more attackers, to make the real ones backfire (Datta & Shadbolt, 2022)."""

    kind = "agent-augmentation"

    triggers: PositiveInt = 200
    """Simulated attackers. There are fewer if the poisons do not go round."""
    trigger: Trigger = RandomBadNet(rate=0.2)
    share: Share = 0.6
    """The part of the defender's data that they divide among them."""
    poison_rate: Share = 0.2
    """The part of that which they stamp."""
    relabel: bool = True
    """Give each a random target, rather than keep the true labels."""


class AdversarialTraining(_SelfPoisoning):
    """Train on the defender's own triggers under true labels (after Geiping et al., 2021).

    This is the multi-agent paper's simplification. Geiping et al. craft poisons in every batch.
    """

    kind = "adversarial-training"

    triggers: PositiveInt = 20
    """Triggers that the defender draws. There are fewer if the stamped images do not go round."""
    trigger: Trigger = RandomBadNet(rate=0.4)
    share: Share = 0.5
    """The part of the defender's data that is divided among the triggers."""
    poison_rate: Share = 0.4
    """The part of that which is stamped."""
    relabel: bool = False
    """Give each trigger a random target, rather than keep the true labels."""
