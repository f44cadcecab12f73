"""Keys that change whenever settings, data or the code behind them change."""

import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from .methods import Method, is_built_in
from .packing import digest, pack
from .settings import Settings

_PACKAGE = Path(__file__).parent.parent
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def fingerprint(*parts: Settings | str | int | None, code: tuple[str, ...] = ()) -> str:
    """A hash of the parts, of the users' methods in them, and of our folders named in `code`."""
    pieces = [torch.__version__, *map(_folder_digest, ("learning", *code))]
    for part in parts:
        if isinstance(part, Settings):
            text, tensors = pack(part)
            pieces.append(digest(tensors, text))
            for method in _methods_in(part):
                pieces.extend(_definition(type(method), set()))
        else:
            pieces.append(repr(part))
    return hashlib.sha256("\0".join(pieces).encode()).hexdigest()[:32]


@cache
def _folder_digest(folder: str) -> str:
    files = sorted((_PACKAGE / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _methods_in(value: Any) -> Iterator[Method]:
    if isinstance(value, Method) and not is_built_in(type(value)):
        yield value
    if isinstance(value, Settings):
        value = vars(value)
    if isinstance(value, dict):
        value = list(value.values())
    for item in value if isinstance(value, list | tuple) else ():
        yield from _methods_in(item)


def _definition(value: Any, seen: set[int]) -> Iterator[str]:
    """What a user's class does, read from its loaded code: a notebook's class has no file."""
    if isinstance(value, type | FunctionType | ModuleType):
        if id(value) in seen or not _is_users(value):
            yield value.__name__
            return
        seen.add(id(value))
    match value:
        case type() | ModuleType():
            inner = [*getattr(value, "__bases__", ()), *_own_members(value)]
        case FunctionType():
            used = [value.__globals__.get(name) for name in _names(value.__code__)]
            closed = list(inspect.getclosurevars(value).nonlocals.values())
            inner = [value.__code__, value.__defaults__, value.__kwdefaults__, *used, *closed]
        case CodeType():
            inner = [value.co_code, value.co_names, value.co_consts]
        case staticmethod() | classmethod():
            inner = [value.__func__]
        case property():
            inner = [value.fget]
        case dict():
            inner = list(value.items())
        case list() | tuple():
            inner = value
        case set() | frozenset():
            inner = sorted(map(repr, value))
        case _:
            yield _constant(value)
            return
    for item in inner:
        yield from _definition(item, seen)


def _constant(value: Any) -> str:
    if isinstance(value, torch.nn.Module):
        return digest(value.state_dict(), repr(value))
    if hasattr(value, "__array__"):
        return str(getattr(value, "shape", "")) + _array_digest(value)
    # The default representation holds an address, which differs in every process.
    return type(value).__name__ if " at 0x" in repr(value) else repr(value)


def _array_digest(value: Any) -> str:
    import joblib

    return str(joblib.hash(value.detach().cpu().numpy() if torch.is_tensor(value) else value))


def _own_members(owner: type | ModuleType) -> list[Any]:
    """Functions, and constants that neither Python nor pydantic put there."""
    return [
        member
        for name, member in sorted(vars(owner).items())
        if isinstance(member, FunctionType) or not name.startswith(("__", "_abc", "model_config"))
    ]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_users(definition: type | FunctionType | ModuleType) -> bool:
    name = definition.__name__ if isinstance(definition, ModuleType) else definition.__module__
    if not name or name.startswith("backfire.") or name in sys.builtin_module_names:
        return False
    if name == "__main__" or (isinstance(definition, type) and issubclass(definition, Method)):
        return True
    return not (getattr(sys.modules.get(name), "__file__", None) or "").startswith(_INSTALLED)
