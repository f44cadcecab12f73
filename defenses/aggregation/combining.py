"""What every rule needs done around it: screening the updates, and averaging the buffers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from ...learning.errors import InputError
from ...learning.layout import Layout
from .base import Aggregator, Round


class Combined(NamedTuple):
    weights: Tensor
    """The new global vector."""
    influence: dict[int, float]
    """For each client that the rule saw: 0 if dropped, 1 if it counts as in a plain average.
    Empty if the rule cannot say."""
    rejected: dict[int, str]
    """The clients that the rule never saw, and why."""
    memory: Mapping[str, Any]
    skipped: str | None = None
    """Why the weights are unchanged."""


def combine(
    aggregator: Aggregator,
    weights: Tensor,
    changes: dict[int, Tensor],
    *,
    layout: Layout,
    counts: Mapping[int, int],
    number: int,
    rng: Generator,
    memory: Mapping[str, Any],
    root_update: Tensor | None = None,
    server_lr: float = 1.0,
) -> Combined:
    """Apply clients' changes to the global vector. `changes` is emptied, to spare the memory."""
    matrix = weights.new_empty(len(changes), layout.size)
    clients, rejected = [], {}
    for client in sorted(changes):
        change = changes.pop(client)
        if change.shape != weights.shape:
            rejected[client] = "misshapen"
        elif not change.isfinite().all():
            rejected[client] = "not finite"
        else:
            matrix[len(clients)] = change
            clients.append(client)
    try:
        if not clients:
            raise InputError("no update arrived")
        aggregator.check(len(clients))
    except InputError as error:
        return Combined(weights, {}, rejected, memory, str(error))

    updates, buffers = matrix[: len(clients)].tensor_split([layout.trainable], dim=1)
    sizes = weights.new_tensor([counts[client] for client in clients])
    start = weights[: layout.trainable]
    update, shares, memory = aggregator(
        Round(number, tuple(clients), updates, sizes, start, layout, rng, memory, root_update)
    )
    plain = sizes / sizes.sum()
    kept = plain if shares is None else shares.float()
    buffer_change = kept / kept.sum().clamp(min=1e-30) @ buffers
    influence = {} if shares is None else dict(zip(clients, (kept / plain).tolist(), strict=True))
    change = torch.cat([server_lr * update.float(), buffer_change])
    return Combined(weights + change, influence, rejected, memory)
