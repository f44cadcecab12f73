"""2x2 max-pooling that is several times faster on a CPU than torch's.

Torch stores an int64 index for each output and scatters gradients into a zeroed buffer. Two
vectorised maxima, over rows and then columns, need neither.
"""

from typing import Any

import torch
from torch import Tensor, nn

_PAIR_AXES = (2, 3)  # of [N, H/2, 2, W/2, 2, C], the second once the first is gone


class MaxPool(nn.Module):
    """Halves height and width, rounding up so that no border pixel is lost."""

    def forward(self, maps: Tensor) -> Tensor:
        height, width = maps.shape[-2:]
        if maps.is_cuda or height % 2 or width % 2:
            return nn.functional.max_pool2d(maps, 2, ceil_mode=True)
        return _PairwiseMax.apply(maps, maps.requires_grad and torch.is_grad_enabled())


class _PairwiseMax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor, needs_gradient: bool) -> Tensor:
        count, channels, height, width = maps.shape
        values = maps.permute(0, 2, 3, 1).reshape(count, height // 2, 2, width // 2, 2, channels)
        first_won = []
        for axis in _PAIR_AXES:
            first, second = values.unbind(axis)
            values = torch.maximum(first, second)
            if needs_gradient:  # as floats, since comparing into booleans is not vectorised
                first_won.append(torch.ge(first, second, out=torch.empty_like(values)))
        ctx.save_for_backward(*first_won)
        return values.permute(0, 3, 1, 2)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        count, channels, height, width = gradients[0].shape
        gradient = gradients[0].permute(0, 2, 3, 1)
        for axis, first_won in zip(_PAIR_AXES[::-1], ctx.saved_tensors[::-1], strict=True):
            pair = gradient.new_empty(*gradient.shape[:axis], 2, *gradient.shape[axis:])
            first, second = pair.unbind(axis)
            torch.mul(gradient, first_won, out=first)
            torch.sub(gradient, first, out=second)
            gradient = pair
        return gradient.view(count, 2 * height, 2 * width, channels).permute(0, 3, 1, 2), None
