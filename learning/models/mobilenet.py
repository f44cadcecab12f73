from collections import OrderedDict
from itertools import pairwise
from typing import Literal

from torch import nn

from ..images import Shape
from .base import Model, pooled_head

_WIDTHS = (32, 64, 128, 128, 256, 256, *[512] * 6, 1024, 1024)


class MobileNet(Model):
    """The first MobileNet, the CSO paper's network for GTSRB (Howard et al., 2017)."""

    kind = "mobilenet"
    static = True

    stem: Literal["small", "imagenet"] = "small"
    """With `imagenet` the first convolution halves each side, as published."""

    def __call__(self, shape: Shape, classes: int) -> nn.Module:
        blocks = [_unit(shape.channels, _WIDTHS[0], 3, stride=2 if self.stem == "imagenet" else 1)]
        for before, after in pairwise(_WIDTHS):
            stride = 2 if after > before > _WIDTHS[0] else 1
            depthwise = _unit(before, before, 3, stride=stride, groups=before)
            blocks.append(depthwise + _unit(before, after, 1))
        head = pooled_head(_WIDTHS[-1], classes)
        return nn.Sequential(OrderedDict(features=nn.Sequential(*blocks)) | head)


def _unit(before: int, after: int, size: int, stride: int = 1, groups: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(before, after, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after), nn.ReLU(inplace=True))
