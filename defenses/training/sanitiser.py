"""Defenses that train, drop the rows whose features look poisoned, and train again."""

from abc import abstractmethod

import torch
from torch import Tensor, nn

from ...learning.errors import InputError
from ...learning.images import indices
from ...learning.inference import infer
from ...learning.training import Job
from .base import Defense, Pool, Train
from .defended import Defended


class Sanitiser(Defense):
    def fit(self, pool: Pool, train: Train) -> Defended:
        (trained,) = train([Job(name="inspected")])
        features = penultimate_features(pool.model(trained.weights), pool.images.pixels)
        labels = pool.images.labels
        classes = [indices(labels == label) for label in labels.unique()]
        diverged = not features.isfinite().all()
        dropped = labels[:0] if diverged else self.suspects(features, classes, pool, train)
        if len(dropped):  # otherwise training again would give the same model
            (trained,) = train([Job(rows=pool.rows_except(dropped))])
        counts = labels[dropped].bincount(minlength=pool.blueprint.classes)
        return pool.serve(trained, dropped=dropped, details={"dropped_by_label": counts.tolist()})

    @abstractmethod
    def suspects(self, features: Tensor, classes: list[Tensor], pool: Pool, train: Train) -> Tensor:
        """The rows to drop, given each row's features [N, D] and the rows under each label."""


def penultimate_features(model: nn.Module, pixels: Tensor) -> Tensor:
    """What the model's last linear or convolutional layer reads, as [N, D]."""
    latest: list[Tensor] = []

    def keep(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        latest[:] = inputs[:1]

    def read(images: Tensor) -> Tensor:
        model(images)
        return torch.flatten(latest[0], 1)

    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    if not layers:
        raise InputError("the model has no linear or convolutional layer to take features from")
    hooks = [layer.register_forward_pre_hook(keep) for layer in layers]
    try:
        return infer(model, pixels, read=read)
    finally:
        for hook in hooks:
            hook.remove()
