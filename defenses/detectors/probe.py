"""Splitting any classifier into a feature extractor and a head, without knowing its code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...learning.errors import InputError


class Probe:
    """Reads and replaces the output of the model's last convolutional stage."""

    def __init__(self, model: nn.Module, example: Tensor, layer: str | None = None) -> None:
        self._model, self._example = model, example[:1]
        self._layer = model.get_submodule(layer) if layer else self._find_layer()

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Logits and features, from one pass."""
        seen: list[Tensor] = []
        with _hooked([self._layer], lambda _, output: seen.append(output)):
            return self._model(images), seen[-1]

    def head(self, features: Tensor) -> Tensor:
        """The logits that these features lead to. The trunk runs on one image and is ignored."""
        with _hooked([self._layer], lambda *_: features):
            return self._model(self._example)

    @torch.no_grad()
    def _find_layer(self) -> nn.Module:
        spatial: list[nn.Module] = []

        def note(layer: nn.Module, output: Any) -> None:
            if isinstance(output, Tensor) and output.ndim == 4 and output[0, 0].numel() > 1:
                spatial.append(layer)

        with _hooked(list(self._model.modules()), note):
            self._model(self._example)
        if not spatial:
            raise InputError("the model has no layer with a spatial output to take features from")
        return spatial[-1]


@contextmanager
def _hooked(layers: list[nn.Module], hook: Callable[[nn.Module, Any], Any]) -> Iterator[None]:
    handles = [layer.register_forward_hook(lambda m, _, out: hook(m, out)) for layer in layers]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()
