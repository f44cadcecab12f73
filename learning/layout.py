"""A network's state as one flat vector, which is how updates are sent, compared and combined."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn


class Entry(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    span: slice
    """Its place in the vector."""


@dataclass(frozen=True)
class Layout:
    """The trainable entries come first, then buffers such as BatchNorm's statistics."""

    entries: dict[str, Entry]
    trainable: int
    """The length of the trainable part."""
    ties: dict[str, str] = field(default_factory=dict)
    """The further names of tied weights, each with the entry that holds them."""

    @classmethod
    def of(cls, network: nn.Module) -> Self:
        state, firsts = network.state_dict(keep_vars=True), dict[int, str]()
        holders = {name: firsts.setdefault(id(tensor), name) for name, tensor in state.items()}
        ties = {name: holder for name, holder in holders.items() if name != holder}
        own = {name: state[name] for name in firsts.values()}
        trainable = {name for name, tensor in own.items() if tensor.requires_grad}
        return replace(cls.of_state(own, trainable), ties=ties)

    @classmethod
    def of_state(cls, state: Mapping[str, Tensor], trainable: Collection[str]) -> Self:
        entries, start = {}, 0
        for name in sorted(state, key=lambda name: name not in trainable):
            tensor = state[name]
            entries[name] = Entry(tensor.shape, tensor.dtype, slice(start, start + tensor.numel()))
            start += tensor.numel()
        return cls(entries, sum(state[name].numel() for name in trainable))

    @cached_property
    def size(self) -> int:
        return sum(entry.shape.numel() for entry in self.entries.values())

    def flatten(self, state: Mapping[str, Tensor]) -> Tensor:
        """A new float32 vector."""
        return torch.cat([state[name].detach().float().reshape(-1) for name in self.entries])

    def unflatten(self, vector: Tensor) -> dict[str, Tensor]:
        """Float32 entries are views of the vector. Counters are rounded to integers again."""
        state = {}
        for name, (shape, dtype, span) in self.entries.items():
            values = vector[span].view(shape)
            state[name] = (values if dtype.is_floating_point else values.round()).to(dtype)
        return state | {name: state[holder] for name, holder in self.ties.items()}
