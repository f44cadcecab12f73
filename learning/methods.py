"""Methods and their lookup by kind: a built-in name, `package.module:Name` or `FILE.py:Name`."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, ClassVar, Self

from pydantic import model_serializer, model_validator

from .errors import InputError, unknown
from .files import existing
from .settings import Settings

_FILE_MODULE = "backfire_file_"
_BY_KIND: dict[tuple[str, str], type["Method"]] = {}


class Method(Settings):
    """Its fields are its settings and its call is its behaviour.

    Each role (trigger, defense, detector...) is a subclass that sets `role`. A built-in method sets
    `kind`; any other gets the reference that imports it.
    """

    role: ClassVar[str]
    kind: ClassVar[str]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not is_built_in(cls):
            from_file = cls.__module__.startswith(_FILE_MODULE)
            origin = sys.modules[cls.__module__].__file__ if from_file else cls.__module__
            cls.kind = f"{origin}:{cls.__qualname__}"
        if "kind" in vars(cls):
            _BY_KIND[cls.role, cls.kind] = cls

    @classmethod
    def built_in(cls) -> dict[str, type[Self]]:
        """The methods of this role that ship with Backfire, by kind."""
        return {
            kind: method
            for (_, kind), method in sorted(_BY_KIND.items())
            if issubclass(method, cls) and is_built_in(method)
        }

    @classmethod
    def lookup(cls, kind: str) -> type[Self]:
        """The method of this role that `kind` names."""
        method = _BY_KIND.get((cls.role, kind))
        if ":" in kind and (method is None or ".py:" in kind):
            method = load_reference(kind)
        if method is None:
            raise unknown(cls.role, kind, cls.built_in())
        if not (isinstance(method, type) and issubclass(method, cls)):
            raise InputError(f"{kind} is not a subclass of {cls.__name__}")
        if inspect.isabstract(method):
            raise InputError(f"{kind} must define {', '.join(sorted(method.__abstractmethods__))}")
        return method

    @property
    def name(self) -> str:
        """The kind, without the path of a user's method."""
        return self.kind.rpartition(":")[2].rpartition(".")[2]

    @model_validator(mode="wrap")
    @classmethod
    def _from_kind(cls, given: Any, validate: Callable[[Any], Self], info: Any) -> Self:
        if isinstance(given, str):
            given = {"kind": given}
        if isinstance(given, Mapping) and "kind" in given:
            settings = {key: value for key, value in given.items() if key != "kind"}
            return cls.lookup(str(given["kind"])).model_validate(settings, context=info.context)
        if isinstance(given, Mapping) and "kind" not in vars(cls):
            raise InputError(f"give the {cls.role} a kind: one of {', '.join(cls.built_in())}")
        return validate(given)

    @model_serializer(mode="wrap")
    def _with_kind(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        return {"kind": self.kind} | dump(self)


def is_built_in(definition: Any) -> bool:
    """Whether a class or function is part of Backfire."""
    return definition.__module__.startswith("backfire.")


def load_reference(reference: str) -> Any:
    """Import the object that `package.module:Name` or `FILE.py:Name` names."""
    origin, _, name = reference.rpartition(":")
    try:
        module = _load_file(origin) if origin.endswith(".py") else importlib.import_module(origin)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"cannot import {origin!r}: {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        raise unknown(f"name in {origin}:", name, (n for n in vars(module) if n[0] != "_"))
    return getattr(module, name)


def _load_file(origin: str) -> ModuleType:
    path = existing(origin).resolve()
    source = path.read_bytes()
    # Named by content, and compiled here, so that an edited file never serves its old code.
    name = _FILE_MODULE + hashlib.sha256(bytes(path) + source).hexdigest()[:16]
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # a script expects to import its neighbours
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
