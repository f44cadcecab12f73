"""What a set of images has in common that clean images have not."""

import math
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

from ....learning.images import Images, indices, rank_in_class, take

_LUMA = (0.299, 0.587, 0.114)
_SAMPLE = 96
# A fixed pixel varies at most this much between carriers, beside their liveliest pixels.
_STILL = 0.45
# A value is uncommon if less than this share of every class has it there.
_COMMON = 0.6
# Values count as alike within this many standard deviations at most.
_BULK = 1.45
_PRIOR_IMAGES = 10
_MIN_EVIDENCE = 12.0
# In standard deviations. JPEG smears the surrounding colour into a trigger, but not the brightness.
_BRIGHTNESS_SLACK, _COLOUR_SLACK = 3.0, 7.0
# A carrier has this much of a template's pixels, by weight, and this much of its contrast.
_MATCH, _RELIEF = 0.7, 0.55
# A seam must exceed the tolerance of this share of the pixels.
_LOOSEST = 0.8
# It must also be this many times the steps elsewhere, or this many times that tolerance.
_SEAM, _CRISP = 2.0, 3.0


def brightness(pixels: Tensor) -> Tensor:
    """uint8 [N, ..., C] to [N, ...], weighted as in JPEG."""
    channels = pixels.shape[-1]
    weights = torch.tensor(_LUMA if channels == len(_LUMA) else [1 / channels] * channels)
    return torch.cat([(part.float() @ weights).round_().byte() for part in pixels.split(256)])


class Template(NamedTuple):
    places: Tensor
    """The pixels that it fixes, counted along the rows: [M]."""
    weights: Tensor
    """Each one's part in a match: the rarer its value, the larger."""
    centre: Tensor
    """Their brightness, then each channel's difference from that: [M, 1 + C]."""
    tolerance: Tensor
    """How far a carrier may be from the centre."""

    def matches(self, pixels: Tensor) -> Tensor:
        """Which of the stored images carry it."""
        return torch.cat([self._match(_tones(part, self.places)) for part in pixels.split(256)])

    def mask(self, height: int, width: int) -> Tensor:
        mask = torch.zeros(height * width, dtype=torch.bool)
        return mask.index_fill(0, self.places, True).view(height, width)

    def has_seam(self, carriers: Tensor) -> bool:
        """Whether it ends in a sharp edge, as a stamp does and a part of the picture does not."""
        light, mask = brightness(carriers[:_SAMPLE]).float(), self.mask(*carriers.shape[1:3])
        steps = torch.cat([light.diff(dim=axis).abs().mean(0).flatten() for axis in (1, 2)])
        crosses = torch.cat([mask.diff(dim=axis).flatten() for axis in (0, 1)])
        starts_inside = torch.cat([mask[:-1].flatten(), mask[:, :-1].flatten()])
        elsewhere = steps[~crosses & ~starts_inside].mean().nan_to_num()
        blur = self.tolerance[:, 0].quantile(_LOOSEST)
        return bool(steps[crosses].mean() > (_SEAM * elsewhere).clamp(blur, _CRISP * blur))

    def _match(self, tones: Tensor) -> Tensor:
        near = ((tones - self.centre).abs_() <= self.tolerance).all(2)
        matches = near.float() @ self.weights >= _MATCH
        # A plain grey area is near every pixel of a faded pattern, but has none of its relief.
        relief = self.centre[:, 0] - self.centre[:, 0].float().mean()
        if relief.square().mean().sqrt() > self.tolerance[:, 0].mean() / _BRIGHTNESS_SLACK:
            matches &= tones[..., 0].float() @ relief >= _RELIEF * relief @ relief
        return matches


class Background:
    """How common each brightness is at each pixel of the defender's own images."""

    def __init__(self, trusted: Images) -> None:
        trusted = trusted[rank_in_class(trusted.labels) < _SAMPLE]
        self._brightness = brightness(trusted.pixels).flatten(1).T.contiguous()
        counts, codes = torch.zeros(len(self._brightness), 257), self._brightness.long() + 1
        counts.scatter_add_(1, codes, torch.ones(()).expand(codes.shape))
        self._below = counts.cumsum(1) / len(trusted)
        self._classes = torch.nn.functional.one_hot(trusted.labels).float()

    def template(self, pixels: Tensor, rows: Tensor, agreeing: float) -> Template | None:
        """The pixels, if any, at which a share `agreeing` of the rows has one uncommon value."""
        sample = take(pixels, rows[:_SAMPLE])
        centre, spread = _agreement(brightness(sample).flatten(1), agreeing)
        deviations = NormalDist().inv_cdf((1 + agreeing) / 2)
        spread = (spread * min(1, _BULK / deviations)).round().short()
        places = indices(spread < _STILL * spread.float().quantile(0.95))
        low = (centre - spread).clamp(min=0).long()
        high = (centre + spread).clamp(max=255).long()
        overall = self._below[places, high[places] + 1] - self._below[places, low[places]]
        # The fewer the images, the rarer a value must be before their agreement is no accident.
        limit = min(_COMMON, math.exp(-_MIN_EVIDENCE / (agreeing * len(sample))))
        places = places[overall < limit]
        usual = self._usual(places, centre[places], spread[places])
        rare = usual < limit
        if not rare.any():
            return None
        places, rarity = places[rare], -usual[rare].log()
        centre, spread = _agreement(_tones(sample, places), agreeing)
        slack = torch.tensor([_BRIGHTNESS_SLACK] + [_COLOUR_SLACK] * pixels.shape[3])
        return Template(places, rarity / rarity.sum(), centre, slack * spread / deviations + 1)

    def _usual(self, places: Tensor, centre: Tensor, spread: Tensor) -> Tensor:
        """The share of images with such a brightness, in the class that has it most.

        Carriers may all come from one class, whose own shape is no part of the trigger.
        """
        near = (self._brightness[places].short() - centre[:, None]).abs_() <= spread[:, None]
        counts, sizes = near.float() @ self._classes, self._classes.sum(0)
        overall = (counts.sum(1, keepdim=True) + 1) / (sizes.sum() + 1)
        return ((counts + _PRIOR_IMAGES * overall) / (sizes + _PRIOR_IMAGES)).amax(1)


def _tones(pixels: Tensor, places: Tensor) -> Tensor:
    values = pixels.flatten(1, 2).index_select(1, places)
    light = brightness(values)[..., None].short()
    return torch.cat([light, values - light], 2)


def _agreement(values: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """The median over the images, and the distance from it within which `share` of them lie."""
    ordered = values.short().movedim(0, -1).contiguous().numpy()
    ordered.sort()  # NumPy sorts short rows many times faster than torch finds their medians
    centre = ordered[..., len(values) // 2]
    distances = abs(ordered - centre[..., None])
    distances.sort()
    spread = distances[..., math.ceil(share * len(values)) - 1]
    return torch.tensor(centre), torch.tensor(spread)
