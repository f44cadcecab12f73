"""Upper bounds on a layer's activations, kept among the weights as `<layer>.ceiling`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

CEILING = "ceiling"


def set_ceiling(layer: nn.Module, ceiling: Tensor) -> None:
    """Clip the layer's output from now on. `ceiling` broadcasts against it."""
    if not hasattr(layer, CEILING):
        layer.register_forward_hook(_clip)
    layer.register_buffer(CEILING, ceiling)


def load_weights(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """`load_state_dict`, which also takes the weights of a clipped network."""
    known = network.state_dict()
    for key, tensor in weights.items():
        layer, _, name = key.rpartition(".")
        if name == CEILING and key not in known:
            like = next(network.parameters())
            set_ceiling(network.get_submodule(layer), tensor.to(like, copy=True))
    network.load_state_dict(weights)


def _clip(layer: nn.Module, _: Any, output: Any) -> Any:
    if isinstance(output, tuple):
        return (_clip(layer, _, output[0]), *output[1:])
    ceiling = layer.get_buffer(CEILING).to(output.dtype)
    if ceiling.requires_grad and torch.is_grad_enabled():
        return output - (output - ceiling).relu_()  # `minimum` has a far slower backward pass
    return torch.minimum(output, ceiling)
