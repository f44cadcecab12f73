"""What an architecture is, and the classifier made from one."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from ..images import Shape
from ..methods import Method
from ..seeds import CPU, global_generator
from ..settings import Settings
from .ceilings import load_weights


class Model(Method):
    """An architecture, to be fitted to any image shape and number of classes."""

    role = "model"
    static: ClassVar[bool] = False
    """Whether every training step runs the same operations and draws no random numbers.

    Such a model trains side by side with others, and as a CUDA graph.
    """

    @abstractmethod
    def __call__(self, shape: Shape, classes: int) -> nn.Module:
        """A new network from normalised images [N, C, H, W] to logits [N, classes]."""


def pooled_head(width: int, classes: int) -> dict[str, nn.Module]:
    """The named layers that lead from maps of any size to logits."""
    pool, linear = nn.AdaptiveAvgPool2d(1), nn.Linear(width, classes)
    return {"avgpool": pool, "flatten": nn.Flatten(), "fc": linear}


class Classifier(nn.Module):
    """A network with its normalisation, so that callers only ever handle images in [0, 1]."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, network: nn.Module, mean: Sequence[float] = (0.5,), std: Sequence[float] = (0.25,)
    ) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return self.network((images - self.mean).div_(self.std))

    def weights(self) -> dict[str, Tensor]:
        """A copy of the network's state, on the CPU."""
        return {name: t.to(CPU, copy=True) for name, t in self.network.state_dict().items()}


class Blueprint(Settings):
    """An architecture fitted to a dataset: all that is needed to turn weights into a classifier."""

    model: Model
    shape: Shape
    classes: int

    def build(
        self,
        weights: Mapping[str, Tensor] | None = None,
        *,
        seed: int = 0,
        device: torch.device = CPU,
    ) -> Classifier:
        """A classifier in evaluation mode, with the given weights or fresh ones from `seed`."""
        with global_generator(seed, "weights"):
            network = self.model(self.shape, self.classes)
        if weights is not None:
            load_weights(network, weights)
        classifier = Classifier(network).to(device).eval()
        return classifier.to(memory_format=torch.channels_last)  # pyright: ignore[reportCallIssue]
