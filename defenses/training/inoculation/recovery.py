"""Recovering fixed triggers from the contributions, with no model."""

from typing import NamedTuple

import torch
from torch import Tensor

from ....learning.images import Images, indices, take
from ....learning.progress import progress
from .leads import Scout, codings
from .templates import Background, Template, brightness

# The share of the supposed carriers that must agree, in each round. A lead has many bystanders;
# in the end, only a trigger holds for nearly all, where a shape that they share has exceptions.
_AGREEING = (0.6, 0.85, 0.97, 0.97)
_MAX_CHANCE = 1e-9
_MIN_LIFT = 5.0


class Recovered(NamedTuple):
    agent: int
    label: int
    """The label that most of its carriers have."""
    mask: Tensor
    """bool, [H, W]."""
    pattern: Tensor
    """uint8, [H, W, C]."""
    carriers: Tensor
    """The rows of the pool that carry it, under any label."""


def recover(images: Images, owners: Tensor, trusted: Tensor, min_carriers: int) -> list[Recovered]:
    """Every fixed trigger that an agent put on `min_carriers` images of one label."""
    search = _Search(images, owners, trusted, min_carriers)
    labels = progress("Recovering triggers", images.labels.unique().tolist())
    found = [trigger for label in labels for trigger in search.under(label)]
    return sorted(found, key=lambda trigger: (trigger.agent, trigger.label))


class _Search:
    def __init__(self, images: Images, owners: Tensor, trusted: Tensor, fewest: int) -> None:
        self._images, self._owners, self._fewest = images, owners, fewest
        self._trusted_rows, self._trusted = trusted, images[trusted]
        self._background = Background(self._trusted)
        self._codings = [
            (coding, (coding.alike(trusted) + 1) / (len(trusted) + 1))
            for coding in codings(images.pixels, brightness(images.pixels))
        ]
        self._open = torch.ones(len(images), dtype=torch.bool).index_fill(0, trusted, False)

    def under(self, label: int) -> list[Recovered]:
        of_label = self._trusted_rows[self._trusted.labels == label]
        scouts = [Scout(coding, overall, of_label) for coding, overall in self._codings]
        found = []
        for agent in self._owners[self._open & (self._images.labels == label)].unique().tolist():
            while trigger := self._next(agent, label, scouts):
                self._open[trigger.carriers] = False
                found.append(trigger)
        return found

    def _next(self, agent: int, label: int, scouts: list[Scout]) -> Recovered | None:
        share = indices(self._open & (self._owners == agent))
        group = share[self._images.labels[share] == label]
        if len(group) < self._fewest:
            return None
        pixels = self._images[group].pixels
        for scout in scouts:
            for lead in scout.leads(group, self._fewest):
                template = self._grow(lead, pixels)
                if template and self._is_foreign(template, pixels, label):
                    carries = template.matches(self._images[share].pixels)
                    return self._trigger(agent, template, share[carries])
        return None

    def _grow(self, carriers: Tensor, pixels: Tensor) -> Template | None:
        """Fit a template to the carriers and find its carriers, in turn."""
        template = None
        for agreeing in _AGREEING:
            if (template := self._background.template(pixels, carriers, agreeing)) is None:
                return None
            carriers = indices(template.matches(pixels))
            if len(carriers) < self._fewest:
                return None
        return template

    def _is_foreign(self, template: Template, pixels: Tensor, label: int) -> bool:
        """Whether a group has the pattern far more often than the defender's images do."""
        from scipy.special import betainc

        carriers = take(pixels, template.matches(pixels))
        count, size = len(carriers), len(pixels)
        of_label = self._trusted.labels == label
        if not template.has_seam(carriers):
            return False
        natural = template.matches(self._trusted.pixels).float()
        usual = natural[of_label].mean().nan_to_num().maximum(natural.mean())
        # The chance that so many of all the matches fall in the group, if it is like the rest.
        chance = betainc(count, int(natural.sum()) + 1, size / (size + len(natural)))
        return bool(chance < _MAX_CHANCE and count / size >= _MIN_LIFT * usual)

    def _trigger(self, agent: int, template: Template, carriers: Tensor) -> Recovered:
        carried = self._images[carriers]
        pattern = carried.pixels.float().mean(0).round().byte()
        mask = template.mask(*pattern.shape[:2])
        return Recovered(agent, int(carried.labels.mode().values), mask, pattern, carriers)
