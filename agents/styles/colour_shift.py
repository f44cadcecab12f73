from functools import partial

import torch
from torch import Generator, Tensor

from ...learning.images import Images, to_pixels
from ...learning.inference import batches
from ...learning.seeds import CPU
from ...learning.settings import Fraction
from .base import Look, Moments, Style

_MEANS = (0.3, 0.7)
_STDS = (0.1, 0.3)


class ColourShift(Style):
    """Each agent's images get its own random mean and contrast in each channel. No weights."""

    kind = "colour-shift"

    alpha: Fraction = 1.0
    """How far each image moves towards its agent's colours."""

    def __call__(
        self, images: Images, agents: int, rng: Generator, device: torch.device
    ) -> list[Look]:
        def draw(bounds: tuple[float, float]) -> Tensor:
            return torch.empty(1, images.shape.channels, 1, 1).uniform_(*bounds, generator=rng)

        return [partial(self._shift, Moments(draw(_MEANS), draw(_STDS))) for _ in range(agents)]

    def _shift(self, colours: Moments, pixels: Tensor) -> Tensor:
        shifted = (colours.impose(batch, self.alpha) for batch in batches(pixels, CPU))
        return torch.cat([to_pixels(batch) for batch in shifted])
