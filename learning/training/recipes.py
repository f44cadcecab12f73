"""The `[training]` table: a recipe, and the settings that depart from it."""

from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from .. import limits
from ..devices import cores, has_fast_bf16
from ..settings import Settings

_RECIPES: dict[str, dict[str, Any]] = {
    "fast": {"epochs": 10, "lr": 0.012, "weight_decay": 0.1},
    "sgd": {"epochs": 30, "lr": 0.001, "weight_decay": 0.0},
    "adam": {"epochs": 100, "lr": 0.001, "weight_decay": 0.0},
}
_WARM_UP = 0.25


def _from_recipe(setting: str) -> Any:
    return Field(default_factory=lambda given: _RECIPES[given.get("recipe", "fast")][setting])


class Training(Settings):
    """How a model is trained. A federated run defaults to one epoch of SGD in batches of 32."""

    recipe: Literal["fast", "sgd", "adam"] = "fast"
    """`fast` is AdamW on a one-cycle schedule; `sgd` and `adam` are the two papers' recipes."""
    epochs: Annotated[int, Field(ge=1, le=limits.ROUNDS)] = _from_recipe("epochs")
    """Passes over the data. By default 10 for `fast`, 30 for `sgd` and 100 for `adam`."""
    batch_size: PositiveInt = 128
    """Images in each step."""
    lr: PositiveFloat = _from_recipe("lr")
    """The learning rate; for `fast`, its peak."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """SGD's momentum or Adam's first beta."""
    weight_decay: NonNegativeFloat = _from_recipe("weight_decay")
    """By default 0.1 for `fast`, and otherwise 0."""
    flip: bool | None = None
    """Mirror half the images. By default `fast` does so on datasets where that keeps the label."""
    shift: Annotated[int, Field(ge=0, le=limits.IMAGE_SIDE)] = 0
    """Move each image by up to this many pixels: the usual random crop."""
    validation_share: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Hold out this share of the pool, stop once its loss stops falling, keep the best epoch."""
    patience: PositiveInt = 5
    """Epochs without a lower validation loss before training stops."""
    precision: Literal["fp32", "bf16"] | None = None
    """By default bf16 where the hardware has it."""
    threads: Annotated[int, Field(ge=1, le=limits.WORKERS)] | None = None
    """CPU threads of a job that runs alone; by default every core. It changes the rounding."""

    def settle(self, device: torch.device, *, mirrors: bool = False) -> Self:
        """Fill in the defaults that depend on the hardware and the data."""
        return self.replace(
            flip=mirrors and self.recipe == "fast" if self.flip is None else self.flip,
            precision=self.precision or ("bf16" if has_fast_bf16(device) else "fp32"),
            threads=self.threads or (cores() if device.type == "cpu" else 1),
        )

    def rate(self, epoch: float) -> float:
        """The learning rate after a fractional number of epochs."""
        if self.recipe != "fast":
            return self.lr
        done = epoch / self.epochs
        return self.lr * max(0.0, min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP)))
