"""Showing a Flower strategy a round whose clients have already trained."""

import logging
import random
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.supercore.task_identity import TaskIdentity
from torch import Tensor

from ...learning.errors import InputError
from ...learning.seeds import global_generator
from .base import Round

_MOST_POLLS = 20


class _Roster:
    """As much of a Grid as a strategy needs to sample. A node's id is its client's number."""

    def __init__(self, clients: tuple[int, ...]) -> None:
        self._clients, self._polls = clients, 0

    def get_node_ids(self) -> list[int]:
        self._polls += 1
        if self._polls > _MOST_POLLS:
            raise InputError(f"waits for more than the round's {len(self._clients)} clients")
        return list(self._clients)


def replay(strategy: Any, round: Round, count_keys: Collection[str]) -> Tensor | None:
    """The strategy's change to the trainable weights, or None if it returned no model."""
    if TaskIdentity._run_id is None:  # outside a Flower run; no message can be made without one
        TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
    layout, start = round.layout, round.weights.cpu()
    entries = {name: e for name, e in layout.entries.items() if e.span.start < layout.trainable}
    rows = {client: row for row, client in enumerate(round.clients)}

    def record(vector: Tensor) -> ArrayRecord:
        parts = {name: vector[entry.span].view(entry.shape) for name, entry in entries.items()}
        return ArrayRecord({name: Array(part.numpy()) for name, part in parts.items()})

    def reply(order: Message) -> Message:
        row = rows[order.metadata.dst_node_id]
        arrays = record(start + round.updates[row].cpu())
        metrics = MetricRecord(dict.fromkeys(count_keys, int(round.counts[row])))
        key = next(iter(order.content.array_records), "arrays")
        return Message(RecordDict({key: arrays, "metrics": metrics}), reply_to=order)

    seed = int(torch.randint(2**32, (), generator=round.rng, device=round.rng.device))
    with _seeded(seed), _quiet():
        roster = _Roster(round.clients)
        orders = strategy.configure_train(round.number, record(start), ConfigRecord(), roster)
        orders = sorted(orders, key=lambda order: order.metadata.dst_node_id)
        _warn_of_unread_settings(strategy, orders)
        arrays, _ = strategy.aggregate_train(round.number, list(map(reply, orders)))
    if arrays is None:
        return None
    if {name: tuple(array.shape) for name, array in arrays.items()} != {
        name: tuple(entry.shape) for name, entry in entries.items()
    }:
        raise InputError("returned arrays whose names or shapes are not the model's")
    moved = torch.cat([torch.from_numpy(arrays[name].numpy()).reshape(-1) for name in entries])
    return (moved - start).to(round.weights)


def _warn_of_unread_settings(strategy: Any, orders: list[Message]) -> None:
    configs = (config for order in orders for config in order.content.config_records.values())
    if unread := sorted({key for config in configs for key in config} - {"server-round"}):
        warnings.warn(
            f"{type(strategy).__name__} sends its clients {', '.join(unread)}, which a scenario's "
            "clients do not read: only its work on the server has any effect",
            stacklevel=1,
        )


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Strategies sample with Python's global generator, and draw noise from NumPy's."""
    with global_generator(seed):
        python_state, numpy_state = random.getstate(), np.random.get_state()
        random.seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextmanager
def _quiet() -> Iterator[None]:
    logger = logging.getLogger("flwr")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)
