"""A model in a Flower `ArrayRecord` as the flat vector that aggregators work on."""

from collections.abc import Collection

import torch
from flwr.app import Array, ArrayRecord, RecordDict
from torch import Tensor

from ...learning.errors import unknown
from ...learning.layout import Layout

_STATISTICS = ("running_mean", "running_var", "moving_mean", "moving_variance")


class FlatModel:
    """The global model of one round. Arrays are matched by name, never by position."""

    def __init__(self, arrays: ArrayRecord, buffers: Collection[str] | None) -> None:
        self._state = state = _tensors(arrays)
        if buffers is None:
            buffers = [name for name in state if name.endswith(_STATISTICS)]
        elif strays := set(buffers) - state.keys():
            raise unknown("buffer", min(strays), state)
        floats = [name for name, tensor in state.items() if tensor.is_floating_point()]
        self.layout = Layout.of_state(state, set(floats) - set(buffers))
        is_double = any(tensor.dtype == torch.float64 for tensor in state.values())
        self._dtype = torch.float64 if is_double else torch.float32
        self.vector = self._flatten(state)

    def change_in(self, reply: RecordDict) -> Tensor | None:
        """A client's model less this one, or None unless it sent exactly one of the same form."""
        if len(reply.array_records) != 1:
            return None
        try:
            state = _tensors(*reply.array_records.values())
        except (ValueError, TypeError, EOFError):
            return None
        return (
            self._flatten(state).sub_(self.vector) if _form(state) == _form(self._state) else None
        )

    def record(self, vector: Tensor) -> ArrayRecord:
        """A vector with this model's names, order and types."""
        state = self.layout.unflatten(vector)
        for name, entry in self.layout.entries.items():
            if torch.equal(vector[entry.span], self.vector[entry.span]):
                state[name] = self._state[name]  # a float cannot hold every large integer
        return ArrayRecord({name: Array(state[name].numpy()) for name in self._state})

    def _flatten(self, state: dict[str, Tensor]) -> Tensor:
        return torch.cat([state[name].reshape(-1).to(self._dtype) for name in self.layout.entries])


def _tensors(arrays: ArrayRecord) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array.numpy()) for name, array in arrays.items()}


def _form(state: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in state.items()}
