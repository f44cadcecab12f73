from pydantic import PositiveInt
from torch import nn

from ..images import Shape
from .base import Model
from .pooling import MaxPool


class QuickCnn(Model):
    """Five convolutions with BatchNorm: the most accuracy for the least CPU time."""

    kind = "quick-cnn"
    static = True

    width: PositiveInt = 32
    """Channels of the first stage. Each of the two later stages doubles it."""

    def __call__(self, shape: Shape, classes: int) -> nn.Module:
        narrow, middle, wide = self.width, 2 * self.width, 4 * self.width
        return nn.Sequential(
            # Full-size maps cost the most and teach the least, so the first layer strides.
            *_block(nn.Conv2d(shape.channels, narrow, 4, stride=2, padding=1, bias=False)),
            *_block(_convolution(narrow, middle), MaxPool()),
            *_block(_convolution(middle, middle)),
            *_block(_convolution(middle, wide), MaxPool()),
            *_block(_convolution(wide, wide)),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(wide, classes),
        )


def _convolution(before: int, after: int) -> nn.Conv2d:
    return nn.Conv2d(before, after, 3, padding=1, bias=False)


def _block(convolution: nn.Conv2d, *pool: nn.Module) -> list[nn.Module]:
    return [convolution, *pool, nn.BatchNorm2d(convolution.out_channels), nn.ReLU()]
