"""A user's Flower strategy as an aggregator: a class, a function that makes one, or an instance."""

import inspect
from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import partial
from importlib.metadata import version
from typing import Any, ClassVar, Self

import torch
from pydantic import JsonValue, model_validator
from torch import Tensor

from ...learning.errors import InputError, unknown
from .base import Aggregate, Aggregator, Round, is_strategy
from .columns import gram, products, weighted_sum

_FEWEST = ("min_train_nodes", "min_available_nodes", "num_sampled_clients")
_NEGLIGIBLE = 1e-3


class Foreign(Aggregator):
    """The aggregator that stands for one Flower strategy."""

    resumable = False  # its state is a live object, which only pickle could store
    factory: ClassVar[Any]
    ingredients: ClassVar[tuple[Any, ...]]
    """What cache keys would not find from the factory alone."""

    arguments: dict[str, JsonValue] = {}
    """Passed to the factory. They may also stand beside `kind`."""

    @model_validator(mode="before")
    @classmethod
    def _gather_arguments(cls, given: Any) -> Any:
        if not isinstance(given, Mapping) or not isinstance(given.get("arguments", {}), Mapping):
            return given
        loose = {key: value for key, value in given.items() if key not in ("kind", "arguments")}
        return {"arguments": {**given.get("arguments", {}), **loose}}

    @model_validator(mode="after")
    def _check_factory(self) -> Self:
        self._build()
        return self

    @property
    def name(self) -> str:
        return super().name.replace("<", "").replace(">", "")

    @property
    def fewest_clients(self) -> int:
        layers = _strategies(self._build())
        return max(1, *(getattr(layer, key, 1) for layer in layers for key in _FEWEST))

    def tolerates(self, clients: int) -> int | None:
        stated = (getattr(each, "num_malicious_nodes", None) for each in _strategies(self._build()))
        return next((number for number in stated if number is not None), None)

    def __call__(self, round: Round) -> Aggregate:
        from .replay import replay

        memory = {"strategy": round.memory.get("strategy") or self._build()}
        layers = _strategies(memory["strategy"])
        keys = {getattr(layer, "weighted_by_key", "num-examples") for layer in layers}
        try:
            update = replay(memory["strategy"], round, keys)
        except InputError as error:
            raise InputError(f"{self.name} {error}") from None
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise RuntimeError(f"{self.name} failed in round {round.number}: {cause}") from error
        if update is None:
            return Aggregate(
                torch.zeros_like(round.weights), torch.zeros_like(round.counts), memory
            )
        return Aggregate(update, _shares_in(update, round.updates), memory)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process has to make the class before it can receive a value."""
        return _received, (type(self).factory, self.kind, self.arguments)

    def _build(self) -> Any:
        """A strategy that has seen no round. The user's own instance is never run."""
        factory = type(self).factory
        if is_strategy(factory):
            if self.arguments:
                raise InputError(f"{self.name} is a finished strategy, so it takes no arguments")
            return deepcopy(factory)
        try:
            parameters = inspect.signature(factory).parameters
            takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
            if not takes_any and (strays := self.arguments.keys() - parameters.keys()):
                raise unknown("argument", min(strays), parameters)
            strategy = factory(**self.arguments)
        except Exception as error:
            raise InputError(f"cannot make {self.name}: {error}") from error
        if not is_strategy(strategy):
            raise InputError(
                f"{self.name} is neither an Aggregator nor a strategy of flwr.serverapp.strategy"
            )
        return strategy if isinstance(factory, type) else deepcopy(strategy)


def foreign_aggregator(factory: Any, kind: str) -> type[Foreign]:
    """A class of its own for each factory, so that its kind leads back to it."""
    known = Foreign.registered(kind)
    if known and known.factory is factory:
        return known
    states = [(type(each), vars(each)) for each in _strategies(factory)]
    members = {"__module__": "__main__", "factory": factory}
    members["ingredients"] = (version("flwr"), *states)
    return type(Foreign)("Foreign", (Foreign,), members, reference=kind)  # pyright: ignore


def _received(factory: Any, kind: str, arguments: dict[str, Any]) -> Foreign:
    return foreign_aggregator(factory, kind)(arguments=arguments)


def _strategies(holder: Any) -> Iterator[Any]:
    """The strategy, those that it wraps, or those that a factory refers to."""
    held: list[Any] = []
    if is_strategy(holder):
        yield holder
        held = list(vars(holder).values())
    elif isinstance(holder, partial):
        held = [*holder.args, *holder.keywords.values()]
    elif inspect.isfunction(holder):
        names = inspect.getclosurevars(holder)
        held = [*names.nonlocals.values(), *names.globals.values(), *(holder.__defaults__ or ())]
    for inner in filter(is_strategy, held):
        yield from _strategies(inner)


def _shares_in(update: Tensor, updates: Tensor) -> Tensor | None:
    """No strategy says whom it dropped, but a result that is a mix of the updates shows it."""
    shares, singular = torch.linalg.solve_ex(gram(updates), products(updates, update).cpu())
    shares = shares.where(shares > _NEGLIGIBLE / len(updates), 0)
    error = (weighted_sum(shares, updates) - update).norm()
    return shares if not singular and error < _NEGLIGIBLE * update.norm() else None
