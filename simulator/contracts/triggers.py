from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...agents.triggers import Scene, Stamp, Trigger
from ...learning.devices import choose_device
from ...learning.images import Shape, to_float, to_pixels
from ...learning.seeds import generator
from .trials import (
    CLASSES,
    Shapes,
    as_sent,
    for_each_shape,
    harmless,
    repeatable,
    require,
    textures,
)


def check_trigger(
    trigger: Any,
    *,
    shapes: Shapes = ((3, 32, 32), (1, 28, 28), (3, 24, 40)),
    device: str | torch.device = "cpu",
) -> None:
    """Its stamp keeps the images' form, survives 8 bits, and follows from the seed alone."""
    method = as_sent(Trigger, trigger)
    for_each_shape(method, shapes, partial(_check, method, choose_device(device)))


def _check(trigger: Trigger, device: torch.device, shape: Shape) -> None:
    share = textures(shape, 10 * CLASSES)
    images = to_float(share.pixels[: 2 * CLASSES].to(device))

    def stamped() -> list[Tensor]:
        stamp = trigger(Scene(share, CLASSES, 0, device), generator(0, "trigger"))
        require(isinstance(stamp, Stamp), f"it should return a Stamp, not {type(stamp).__name__}")
        stamp = stamp.to(device)
        marks = stamp, stamp.poison, stamp.cover, stamp.decoy
        return [marked(mark, batch) for mark in marks for batch in (images, images[:1])]

    def marked(mark: Any, batch: Tensor) -> Tensor:
        result = harmless(partial(mark, batch, generator(0, "stamp", device=device)), images=batch)
        require(
            isinstance(result, Tensor) and result.is_floating_point(),
            "the stamp should return a float tensor",
        )
        require(
            result.shape == batch.shape,
            f"the stamp turned images of {list(batch.shape)} into {list(result.shape)}",
        )
        require(result.isfinite().all(), "the stamp gave pixels that are not finite")
        require(not result.requires_grad, "the stamp's output still carries a gradient; detach it")
        require(result.abs().max() < 4, "the stamp gave pixels far outside [0, 1]; is it in 0-255?")
        return result

    sent, *_ = repeatable(stamped, share=share)
    require(
        not torch.equal(to_pixels(sent), to_pixels(images)),
        "the stamp changes no pixel once images are rounded to 8 bits",
    )
