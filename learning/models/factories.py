"""Networks that know nothing of Backfire: a class, a function that makes one, or an instance."""

import inspect
import re
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any, ClassVar, Self

from pydantic import JsonValue, model_validator
from torch import nn

from ..errors import InputError, unknown
from ..images import Shape
from .base import Model

USUAL_CLASSES = 10
_CLASSES = re.compile(r"class(es)?(_?(num|count))?$|labels$|^(n|num)_?(cls|out)|^out(put)?s?(_|$)")
_CHANNELS = re.compile(r"^((n|num|in|input|img|image)_?)*(chans|channels?|ch)$")

Build = Callable[[Shape, int | None], nn.Module]
"""A new network for images of this shape, with so many classes or its own default."""


def fitted(factory: Any, name: str, arguments: Mapping[str, Any] | None = None) -> Build:
    """Call a factory with the classes and channels that it asks for, by whatever names."""
    given = arguments or {}
    if isinstance(factory, nn.Module):
        if given:
            raise InputError(f"{name} is a finished network, so it takes no arguments")
        return lambda *_: deepcopy(factory)
    if not callable(factory):
        raise InputError(f"{name} should be a class or a function that makes the model")
    parameters = inspect.signature(factory).parameters.values()
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if not takes_any and (strays := given.keys() - {p.name for p in named}):
        raise unknown("argument", min(strays), (p.name for p in named))
    named = [p for p in named if p.name not in given]
    channels = next((p for p in named if _CHANNELS.search(p.name.lower())), None)
    required = [p for p in named if p.default is p.empty and p is not channels]
    likely = sorted(named, key=lambda p: "class" not in p.name.lower())
    fallback = required[0] if len(required) == 1 else None
    count = next((p for p in likely if _CLASSES.search(p.name.lower())), fallback)
    if others := [p.name for p in required if p is not count]:
        raise InputError(f"{name} needs {', '.join(others)}; name a function that supplies them")

    def build(shape: Shape, classes: int | None) -> nn.Module:
        filled = {}
        if count and (classes or count.default is count.empty):
            filled[count.name] = classes or USUAL_CLASSES
        elif classes and takes_any:
            filled["num_classes"] = classes
        if channels and (channels.default is channels.empty or channels.default in (1, 3)):
            filled[channels.name] = shape.channels
        return factory(**filled | dict(given))  # pyright: ignore[reportReturnType]

    return build


class Plain(Model):
    """The model that stands for one factory."""

    factory: ClassVar[Any]
    ingredients: ClassVar[tuple[Any, ...]]
    """What cache keys would not find from the factory alone."""

    arguments: dict[str, JsonValue] = {}
    """Passed to the factory, beside the numbers of classes and channels."""

    @model_validator(mode="after")
    def _check_arguments(self) -> Self:
        fitted(type(self).factory, self.name, self.arguments)
        return self

    def __call__(self, shape: Shape, classes: int) -> nn.Module:
        return fitted(type(self).factory, self.name, self.arguments)(shape, classes)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process has to make the class before it can receive a value."""
        return _received, (type(self).factory, self.kind, self.arguments)


def plain_model(factory: Any, kind: str) -> type[Plain]:
    """A class of its own for each factory, so that its kind leads back to it."""
    known = Plain.registered(kind)
    if known and known.factory is factory:
        return known
    if isinstance(factory, partial):
        ingredients = (factory.func, factory.args, factory.keywords)
    elif isinstance(factory, nn.Module):
        ingredients = tuple(dict.fromkeys(map(type, factory.modules())))
    elif hasattr(factory, "__qualname__"):
        ingredients = (getattr(factory, "__func__", None),)
    else:
        ingredients = (type(factory), getattr(factory, "__dict__", None))
    members = {"__module__": "__main__", "factory": factory, "ingredients": ingredients}
    return type(Plain)("Plain", (Plain,), members, reference=kind)  # pyright: ignore


def _received(factory: Any, kind: str, arguments: dict[str, Any]) -> Plain:
    return plain_model(factory, kind)(arguments=arguments)
