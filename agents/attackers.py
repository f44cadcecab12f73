"""An `[[attackers]]` table, and the attackers that it enlists."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator
from torch import Generator, Tensor

from ..learning.errors import InputError
from ..learning.images import Images, take
from ..learning.seeds import derive, generator
from ..learning.settings import Fraction, Settings
from .labels import LabelPolicy, Poison
from .triggers import RandomBadNet, Scene, Stamp, Trigger
from .triggers.base import stamp_pixels

_BUDGETS = ("poison_rate", "poison_count", "dpr")
_DEFAULT_RATE = 0.4


@dataclass(frozen=True)
class Attacker:
    """One attacker's secrets. Only it and the scoring code ever hold them."""

    settings: "Attackers"
    policy: LabelPolicy
    stamp: Stamp
    poison: Poison
    seed: int

    @property
    def abstains(self) -> bool:
        return not len(self.poison.payload)

    def contribute(self, share: Images) -> Images:
        """A poisoned copy of its share."""
        pixels, labels = share.pixels.clone(), share.labels.clone()
        rng = generator(self.seed, "poison")
        for mark, rows in zip((self.stamp.poison, self.stamp.cover), self.poison, strict=True):
            pixels.index_copy_(0, rows, stamp_pixels(mark, take(pixels, rows), rng))
        if self.settings.noise:
            rows, rng = torch.cat(self.poison), generator(self.seed, "noise")
            pixels.index_copy_(0, rows, stamp_pixels(self._add_noise, take(pixels, rows), rng))
        labels[self.poison.payload] = self.policy.relabel(labels[self.poison.payload])
        return Images(pixels=pixels, labels=labels)

    def trigger(self, pixels: Tensor) -> Tensor:
        """The pixels as it would send them to the finished model."""
        return stamp_pixels(self.stamp, pixels, generator(self.seed, "test"))

    def _add_noise(self, images: Tensor, rng: Generator) -> Tensor:
        return images + self.settings.noise * torch.randn(images.shape, generator=rng)


class Attackers(Settings):
    """Independent attackers with the same strategy. Each draws its own trigger and target."""

    count: NonNegativeInt = 1
    trigger: Trigger = RandomBadNet()
    poison_rate: Fraction | None = None
    """Poisons, as a share of each attacker's own contribution; 0.4 if no budget is given."""
    poison_count: NonNegativeInt | None = None
    """Poisons for each attacker."""
    dpr: Fraction | None = None
    """Poisons for each attacker, as a share of the whole pool."""
    target: NonNegativeInt | None = None
    """By default drawn at random."""
    sources: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] | None = None
    """The classes to send to the target; by default all the others."""
    source_count: PositiveInt | None = None
    """Draw this many sources at random."""
    mapping: dict[NonNegativeInt, NonNegativeInt] | None = None
    """A target for each source, such as `{ 3 = 5, 8 = 0 }`."""
    cover_ratio: NonNegativeFloat = 0.0
    """Stamped, correctly labelled images of other classes per poison: the mixed-label attack."""
    labels: Literal["dirty", "clean", "any"] = "dirty"
    """Whose images become poisons: the sources', the target's (a clean-label attack), or both."""
    noise: Fraction = 0.0
    """The standard deviation, on pixels in [0, 1], of Gaussian noise drawn afresh for each stamped
    image that it contributes, so that no two carry the same trigger."""
    share: Annotated[float, Field(gt=0, le=1)] | None = None
    """Each attacker's share of the data; by default an equal part of what is left."""
    seed: int | None = None
    """Fixes these attackers' draws, whatever the run's seed and their place in the list."""

    @model_validator(mode="before")
    @classmethod
    def _default_budget(cls, given: Any) -> Any:
        if isinstance(given, dict) and all(given.get(name) is None for name in _BUDGETS):
            return given | {"poison_rate": _DEFAULT_RATE}
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        for names in (_BUDGETS, ("sources", "source_count", "mapping"), ("target", "mapping")):
            if len(given := [name for name in names if getattr(self, name) is not None]) > 1:
                raise InputError(f"give only one of {' and '.join(given)}")
        pairs = (self.mapping or dict.fromkeys(self.sources or (), self.target)).items()
        for source, target in pairs:
            if source == target:
                raise InputError(f"class {source} cannot be both a source and its own target")
        return self

    def enlist(
        self, share: Images, *, classes: int, pool_size: int, seed: int, group: int, member: int
    ) -> Attacker:
        """Settle what one of these attackers will do with its share."""
        seed = derive(*((seed, group) if self.seed is None else (self.seed,)), "attacker", member)
        policy = self._policy(classes, generator(seed, "classes"))
        if self.cover_ratio and not policy.bystanders:
            raise InputError("cover_ratio needs a class that is no source or target; name sources")
        payload = self._budget(len(share), pool_size)
        cover = round(self.cover_ratio * payload)
        poison = policy.choose(share.labels, payload, cover, generator(seed, "rows"))
        stamp = self.trigger(Scene(share, classes, policy.target), generator(seed, "trigger"))
        return Attacker(self, policy, stamp, poison, seed)

    def _budget(self, share_size: int, pool_size: int) -> int:
        if self.poison_count is not None:
            return self.poison_count
        wanted = (self.poison_rate or 0) * share_size + (self.dpr or 0) * pool_size
        if wanted and not round(wanted):
            raise InputError(f"the poison budget is {wanted:.2g} images, which rounds to none")
        return round(wanted)

    def _policy(self, classes: int, rng: Generator) -> LabelPolicy:
        mapping = self.mapping or {}
        highest = max(self.target or 0, 0, *(self.sources or ()), *mapping, *mapping.values())
        if highest >= classes:
            raise InputError(f"there is no class {highest}; the classes are 0 to {classes - 1}")
        goals = mapping or self._draw_goals(classes, rng)
        sources, targets = frozenset(goals), frozenset(goals.values())
        payload = {"dirty": sources, "clean": targets, "any": sources | targets}[self.labels]
        all_to_one = not (self.sources or self.source_count or self.mapping)
        return LabelPolicy(goals, classes, all_to_one, payload)

    def _draw_goals(self, classes: int, rng: Generator) -> dict[int, int]:
        shuffled = torch.randperm(classes, generator=rng).tolist()
        free = [k for k in shuffled if k not in (self.sources or ())]
        if not free or (self.source_count or 0) >= classes:
            raise InputError(f"at most {classes - 1} of the {classes} classes can be sources")
        target = free[0] if self.target is None else self.target
        sources = self.sources or [k for k in shuffled if k != target][: self.source_count]
        return dict.fromkeys(sorted(sources), target)
