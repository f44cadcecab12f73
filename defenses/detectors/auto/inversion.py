"""Recovering a trigger for each class by descent, steered by CSO away from the class's own look.

Each search starts with a generous allowance of pixels, where a backdoor is easy to stumble on, and
shrinks it to one that is too small to fool a clean model.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Generator, Tensor, nn

from ....learning.images import take, to_float
from ..adam import Adam
from ..objective import Objective
from .bench import Bench, Family, Trial, Trigger

IMAGES_A_STEP = 4
STEPS, PAIR_STEPS = 60, 24
_GRID = 32
_SHRINKING = 0.7
_PATTERN_RATE, _MASK_RATE = 0.35, 0.5
BLUR = 0.6
_FREE = 0.5


class Allowance(NamedTuple):
    """The share of the image that a trigger may hide, at first and at last."""

    first: float
    last: float
    local: bool


ALLOWANCES: dict[Family, Allowance] = {
    "patch": Allowance(0.15, 0.012, local=True),
    "blend": Allowance(0.6, 0.07, local=False),
}


class OutOfTime(Exception):
    """The deadline came in the middle of a search."""


class Inversion:
    def __init__(
        self, bench: Bench, objective: Objective, rng: Generator, out_of_time: Callable[[], bool]
    ) -> None:
        self._bench, self._objective, self._rng = bench, objective, rng
        self._out_of_time = out_of_time

    def trials(self, classes: Sequence[int]) -> Iterator[Trial]:
        bench, device = self._bench, self._rng.device
        labels, (channels, height, width) = bench.searched.labels, bench.searched.shape
        problems = [(family, target) for family in ALLOWANCES for target in classes]
        targets = torch.tensor([target for _, target in problems], device=device)
        allowances = torch.tensor([ALLOWANCES[family] for family, _ in problems], device=device)
        colours = torch.empty(len(problems), channels, height, width, device=device)
        colours.uniform_(0.3, 0.7, generator=self._rng)
        places = colours.new_zeros(len(problems), 1, min(height, _GRID), min(width, _GRID))
        found = self._descend(
            colours, places, allowances, targets, labels != targets[:, None], STEPS
        )
        triggers = [Trigger(*parts) for parts in zip(*found, strict=True)]
        for (family, target), trigger in zip(problems, triggers, strict=True):
            yield Trial(family, target, float(bench.margins(trigger)[target]), trigger)

        count = len(classes)
        sources = [
            self._likeliest_source(*each) for each in zip(triggers[:count], classes, strict=True)
        ]
        eligible = labels == labels.new_tensor(sources)[:, None]
        state = (part[:count].detach().clone() for part in (colours, places))
        allowances = allowances[:count, [1, 1, 2]]
        found = self._descend(*state, allowances, targets[:count], eligible, PAIR_STEPS)
        for target, source, *parts in zip(classes, sources, *found, strict=True):
            trigger = Trigger(*parts)
            images = to_float(bench.held_out[bench.held_out.labels == source].pixels)
            margin = float(bench.leads(trigger.stamp(images))[:, target].mean())
            yield Trial("pair", target, margin, trigger, source)

    def _likeliest_source(self, trigger: Trigger, target: int) -> int:
        bench, labels = self._bench, self._bench.survey.labels
        leads = bench.leads(trigger.stamp(to_float(bench.survey.pixels)))[:, target]
        members = nn.functional.one_hot(labels, bench.classes).T * (labels != target)
        gains = (members * (leads - 0.5 * bench.clean_leads[:, target])).sum(1) / members.sum(1)
        return int(gains.nan_to_num(-torch.inf).argmax())

    def _descend(
        self,
        colours: Tensor,
        places: Tensor,
        allowances: Tensor,
        targets: Tensor,
        eligible: Tensor,
        steps: int,
    ) -> Trigger:
        first, last, local = allowances.T[..., None, None, None]
        scale = _MASK_RATE / _PATTERN_RATE * local
        optimizer = Adam([colours, places], _PATTERN_RATE, betas=(0.8, 0.95))
        for step in range(steps):
            if self._out_of_time():
                raise OutOfTime
            allowance = last * (first / last) ** max(0, 1 - step / steps / _SHRINKING)
            trigger = _trigger(colours, places * scale, allowance)
            images = Trigger(*(part[:, None] for part in trigger)).stamp(self._draw(eligible))
            optimizer.rate = _PATTERN_RATE * min(1, 3 * (1 - step / steps))
            ramp = torch.full_like(targets, float(step >= _FREE * steps), dtype=images.dtype)
            optimizer.minimise((images * self._objective(images, targets, ramp).gradient).sum())
            colours.detach().clamp_(0, 1)
        return _trigger(colours.detach(), places.detach() * scale, last)

    def _draw(self, eligible: Tensor) -> Tensor:
        """[problems, images, C, H, W], each problem's from its own eligible rows."""
        lots = torch.rand(eligible.shape, generator=self._rng, device=self._rng.device) + eligible
        rows = lots.topk(IMAGES_A_STEP).indices
        return to_float(take(self._bench.searched.pixels, rows.flatten())).unflatten(0, rows.shape)


def _trigger(colours: Tensor, places: Tensor, allowance: Tensor) -> Trigger:
    """The allowance, shared out among the pixels. Blurring favours a compact shape."""
    blurred = nn.functional.avg_pool2d(places, 3, 1, 1, count_include_pad=False)
    shares = places.lerp(blurred, BLUR).flatten(1).softmax(1).view_as(places)
    mask = (shares * allowance * places[0].numel()).clamp(max=1)
    mask = nn.functional.interpolate(mask, colours.shape[2:])
    return Trigger(mask, mask * colours)
