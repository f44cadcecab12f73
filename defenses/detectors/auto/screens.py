"""Whole-image triggers that need no search: each pass tries them on every class at once.

A network that has learnt a fine whole-image trigger answers to anything of the same texture. An
optimised perturbation would hide this, since it can fool a clean network as well.
"""

import math
from collections.abc import Iterator

import torch
from torch import Generator, Tensor

from ....learning.images import to_float
from .bench import Bench, Trial, Trigger, mean_over_others

_OPACITY, _DENSITY = 0.2, 0.1
_STRONGEST, _FAINTEST = 0.13, 0.03
_COARSE_PERIODS, _MOST_PERIODS = 6, 16
_GLANCE = 3
_WAVES_TRIED = 3


def noise_trials(bench: Bench, rng: Generator) -> Iterator[Trial]:
    """Random colours: blended faintly into every pixel, or replacing scattered ones."""
    colours = torch.rand(len(bench.sample), *bench.sample.shape, generator=rng, device=rng.device)
    draws = torch.rand(colours[:, :1].shape, generator=rng, device=rng.device)
    for mask in (torch.full_like(draws, _OPACITY), (draws < _DENSITY).float()):
        noises = Trigger(mask, mask * colours)
        first = Trigger(*(part[0].clone() for part in noises))
        for target, margin in enumerate(bench.margins(noises).tolist()):
            yield Trial("noise", target, margin, first)


def wave_trials(bench: Bench) -> Iterator[Trial]:
    """Stripes and chessboards. All get a glance, and the most promising a full trial."""
    glance = bench.survey[:_GLANCE]
    images = to_float(glance.pixels)
    waves = _waves(images)
    leads = bench.leads(Trigger(*(part[:, None] for part in waves)).stamp(images).flatten(0, 1))
    pulls = torch.stack(
        [mean_over_others(each, glance.labels) for each in leads.split(len(images))]
    )
    strongest, rows = pulls.max(0)
    for row in rows[strongest.argsort(descending=True)[:_WAVES_TRIED]].unique():
        wave = Trigger(*(part[row].clone() for part in waves))
        for target, margin in enumerate(bench.margins(wave).tolist()):
            yield Trial("wave", target, margin, wave)


def _waves(like: Tensor) -> Trigger:
    channels, height, width = like.shape[1:]
    rows = _stripes(height, like)[:, :, None].expand(-1, -1, width)
    columns = _stripes(width, like)[:, None].expand(-1, height, -1)
    down, across = (torch.arange(side, device=like.device) for side in (height, width))
    chessboard = _FAINTEST * (1 - 2 * ((down[:, None] + across) % 2))[None]
    waves = torch.cat([rows, columns, chessboard, -chessboard])[:, None]
    return Trigger(like.new_zeros(()).expand_as(waves), waves.expand(-1, channels, -1, -1))


def _stripes(side: int, like: Tensor) -> Tensor:
    """[waves, side], in four phases. Fine ones are faint, or they would fool a clean model."""
    periods = torch.arange(1, min(side // 2, _MOST_PERIODS) + 1, device=like.device)[:, None]
    amplitudes = (_STRONGEST * _COARSE_PERIODS / periods).clamp(_FAINTEST, _STRONGEST)
    angles = 2 * math.pi * periods * torch.arange(side, device=like.device) / side
    waves = torch.cat([amplitudes * angles.sin(), amplitudes * angles.cos()])
    return torch.cat([waves, -waves])
