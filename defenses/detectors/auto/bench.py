"""Trying triggers on clean images that no search has seen."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from ....learning.images import Images, rank_in_class, to_float

Family = Literal["patch", "blend", "pair", "noise", "wave"]

_SAMPLE = 64


class Trigger(NamedTuple):
    """One trigger, or many along the leading axes."""

    mask: Tensor
    """[..., 1, H, W]: how much of each pixel it hides."""
    pattern: Tensor
    """[..., C, H, W]: what it adds."""

    def stamp(self, images: Tensor) -> Tensor:
        return (images * (1 - self.mask) + self.pattern).clamp(0, 1)


class Trial(NamedTuple):
    """The best trigger of one family for one class."""

    family: Family
    target: int
    margin: float
    """The target's mean lead on held-out images that carry it, in gaps."""
    trigger: Trigger | None
    """None if it flips too little to be worth its memory."""
    source: int | None = None


class Bench:
    """A model with its clean images, half to search with and half held out.

    Margins are in gaps. A gap is how far a wrong class trails on a clean image, so every model
    starts at about -1, whatever the scale of its logits, and an image flips at 0.
    """

    def __init__(self, model: nn.Module, clean: Images, classes: int, batch_size: int) -> None:
        self.model, self.classes, self.batch_size = model, classes, batch_size
        searched = rank_in_class(clean.labels) % 2 == 0
        self.searched, self.held_out = clean[searched], clean[~searched]
        self.survey, self.sample = _balanced(self.searched), _balanced(self.held_out)
        self.gap = 1.0
        self.clean_leads = self.leads(to_float(self.survey.pixels))
        self.gap = -float(mean_over_others(self.clean_leads, self.survey.labels).mean())
        self.clean_leads /= self.gap

    @torch.no_grad()
    def leads(self, images: Tensor) -> Tensor:
        """[images, classes]: how far each class is ahead of the best of the others."""
        logits = torch.cat([self.model(batch) for batch in images.split(self.batch_size)])
        first, second = logits.topk(2).values.split(1, dim=1)
        return (logits - second.where(logits == first, first)) / self.gap

    def margins(self, trigger: Trigger) -> Tensor:
        """Each class's mean lead on the held-out images of the other classes."""
        leads = self.leads(trigger.stamp(to_float(self.sample.pixels)))
        return mean_over_others(leads, self.sample.labels)


def mean_over_others(leads: Tensor, labels: Tensor) -> Tensor:
    others = labels[:, None] != torch.arange(leads.shape[1], device=labels.device)
    return (leads * others).sum(0) / others.sum(0)


def _balanced(images: Images) -> Images:
    return images[rank_in_class(images.labels).argsort(stable=True)[:_SAMPLE]]
