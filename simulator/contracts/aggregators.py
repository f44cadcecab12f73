from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ...defenses.aggregation import Aggregate, Aggregator, Round
from ...learning.devices import choose_device
from ...learning.layout import Layout
from ...learning.seeds import generator
from .trials import as_sent, failing_as, repeatable, require


def check_aggregator(
    aggregator: Any, *, clients: int = 11, device: str | torch.device = "cpu"
) -> None:
    """It leaves its input alone, ignores the clients' order and survives updates of zero."""
    rule = as_sent(Aggregator, aggregator)
    with failing_as(f"{rule.name}, with {clients} clients"):
        rule.check(clients)
        first = _round(clients, choose_device(device))
        result = _checked(rule, first)
        if rule.resumable:
            tensors = all(isinstance(value, Tensor) for value in result.memory.values())
            require(tensors, "its memory should hold only tensors, or set `resumable = False`")
            _checked(rule, replace(first, number=2, memory=result.memory))
        _checked(rule, replace(first, updates=torch.zeros_like(first.updates)))

        backwards = replace(first, updates=first.updates.flip(0), counts=first.counts.flip(0))
        same = _call(rule, backwards).update.allclose(result.update, atol=1e-5)
        require(same, "its update depends on the order of the clients")


def _round(clients: int, device: torch.device) -> Round:
    """Updates that point roughly one way, as honest clients' do."""
    with torch.device("meta"):
        layout = Layout.of(nn.Sequential(nn.Linear(12, 8), nn.Linear(8, 5)))
    draws = torch.randn(clients + 3, layout.size, generator=generator(0, "updates")).to(device)
    weights, trend = draws[0], draws[1]
    updates = (trend + draws[2:]) / 100
    counts = torch.arange(100.0, 100 + clients, device=device)
    numbers, rng = tuple(range(clients)), generator(0, device=device)
    return Round(1, numbers, updates[1:], counts, weights, layout, rng, {}, updates[0])


def _call(rule: Aggregator, round: Round) -> Aggregate:
    return rule(replace(round, rng=generator(0, "rule", device=round.updates.device)))


def _checked(rule: Aggregator, round: Round) -> Aggregate:
    results: list[Aggregate] = []

    def call() -> tuple[Tensor, Tensor | None]:
        results.append(_call(rule, round))
        require(isinstance(results[-1], Aggregate), "it should return an Aggregate")
        return results[-1][:2]

    given = {k: vars(round)[k] for k in ("updates", "counts", "weights")}
    update, shares = repeatable(call, **given, memory=round.memory)
    require(update.shape == round.weights.shape, "its update should have one value for each weight")
    require(update.device == round.updates.device, "its update should be on the updates' device")
    require(update.isfinite().all(), "its update is not finite; guard against lengths of zero")
    require(
        shares is None or (shares.shape == round.counts.shape and (shares >= 0).all()),
        "its shares should be one number, 0 or more, for each client",
    )
    return results[0]
