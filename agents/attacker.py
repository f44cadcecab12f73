"""One attacker, with everything settled but the costly drawing of its stamp."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Generator, Tensor

from ..learning.images import Images, take
from ..learning.seeds import generator
from .labels import LabelPolicy, Poison
from .tactics import PoisonedData, Tactic
from .triggers.base import Scene, Stamp, stamp_pixels

if TYPE_CHECKING:
    from .attackers import Attackers

Mark = Callable[[Tensor, Generator], Tensor]


@dataclass(eq=False)
class Attacker:
    """One attacker's secrets. Only it and the scoring code ever hold them."""

    settings: "Attackers"
    scene: Scene
    policy: LabelPolicy
    poison: Poison
    seed: int
    lender: "Attacker | None" = None
    """The ally whose stamp it uses."""
    member: int = 0
    """Its place among the attackers of its table."""

    @cached_property
    def stamp(self) -> Stamp:
        return self.tactic.adapt_stamp(self, (self.lender or self)._drawn)

    @cached_property
    def _drawn(self) -> Stamp:
        return self.settings.trigger(self.scene, generator(self.seed, "trigger"))

    @property
    def abstains(self) -> bool:
        return not len(self.poison.payload)

    @property
    def tactic(self) -> Tactic:
        return PoisonedData() if self.abstains else self.settings.tactic

    def contribute(self, share: Images) -> Images:
        """A poisoned copy of its share."""
        if self.abstains:
            return share
        pixels, labels, stamp = share.pixels.clone(), share.labels.clone(), self.stamp
        rng = generator(self.seed, "poison", device=stamp.device)
        for mark, rows in zip((stamp.poison, stamp.cover, stamp.decoy), self.poison, strict=True):
            pixels.index_copy_(0, rows, stamp_pixels(mark, take(pixels, rows), rng))
        if self.settings.noise:
            rows, rng = torch.cat(self.poison), generator(self.seed, "noise")
            pixels.index_copy_(0, rows, stamp_pixels(self._add_noise, take(pixels, rows), rng))
        labels[self.poison.payload] = self.policy.relabel(labels[self.poison.payload])
        return Images(pixels=pixels, labels=labels)

    def marks(self, device: torch.device) -> list[Mark]:
        """How it marks poisons, cover images and decoys in the batches of a training."""

        def noisy(mark: Mark) -> Mark:
            return lambda images, rng: self._add_noise(mark(images, rng).clamp(0, 1), rng)

        stamp = self.stamp.to(device)
        marks: list[Mark] = [stamp.poison, stamp.cover, stamp.decoy]
        return list(map(noisy, marks)) if self.settings.noise else marks

    def trigger(self, pixels: Tensor, part: Stamp | None = None) -> Tensor:
        """The pixels as it would send them to the finished model, or with one of `stamp.parts`."""
        stamp = part or self.stamp
        return stamp_pixels(stamp, pixels, generator(self.seed, "test", device=stamp.device))

    def _add_noise(self, images: Tensor, rng: Generator) -> Tensor:
        noise = torch.randn(images.shape, generator=rng, device=rng.device)
        return images + self.settings.noise * noise
