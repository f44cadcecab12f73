"""The TOML files that users write: finding them, reading them, and changing them by dotted path."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..learning.datasets import NAMED
from ..learning.errors import InputError, unknown
from ..learning.files import existing, read_text
from ..learning.settings import Settings

_BUILT_IN_FOLDERS = {"scenario": ".", "study": "studies", "game": "games"}


def built_in_documents(what: str) -> dict[str, Path]:
    """The scenarios, studies or games that ship with Backfire, by name."""
    folder = Path(__file__).parent.parent / "scenarios" / _BUILT_IN_FOLDERS[what]
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def read_document(source: str | Path, what: str) -> dict[str, Any]:
    """Parse a file or a built-in name. Paths in a file are relative to that file."""
    path, built_in = Path(source), built_in_documents(what)
    if str(source) == path.stem and not path.is_file():
        if path.stem not in built_in:
            raise unknown(what, path.stem, [*built_in, *map(str, Path().glob("*.toml"))])
        path = built_in[path.stem]
    path = existing(path)
    try:
        document = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"cannot read '{path}': {error}") from None
    return _anchored(document, path.resolve().parent)


def parse_assignment(text: str) -> tuple[str, Any]:
    """Split `PATH=VALUE`. The value is TOML, or else plain text."""
    path, equals, value = (part.strip() for part in text.partition("="))
    if not (path and equals):
        raise InputError(f"--set takes PATH=VALUE, such as training.epochs=4, not {text!r}")
    try:
        return path, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        if value.startswith("[") and value.endswith("]") and "{" not in value:
            # Shells strip the quotes from ["a", "b"].
            return path, [word.strip() for word in value[1:-1].split(",")]
        return path, value


def plain(value: Any) -> Any:
    """A copy as a file would hold it, with no settings objects, tuples, ranges or arrays."""
    if isinstance(value, Settings):
        return value.model_dump(mode="json", exclude_unset=True)
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    if isinstance(value, Path):
        return str(value)
    return value.tolist() if hasattr(value, "tolist") else value


def dotted(table: Any, prefix: str = "") -> Any:
    """Nested tables as dotted paths, since TOML reads `a.b = 1` as `a = { b = 1 }`."""
    if not isinstance(table, Mapping):
        return table
    paths = {}
    # The kind goes first, as changing it drops the settings beside it.
    for key, value in sorted(table.items(), key=lambda entry: entry[0] != "kind"):
        nested = isinstance(value, Mapping) and value and not str(key).endswith("mapping")
        paths |= dotted(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": plain(value)}
    return paths


def with_changes(
    document: Mapping[str, Any] | Settings, changes: Mapping[str, Any]
) -> dict[str, Any]:
    """A copy with each dotted path set. A number in a path indexes a list, or appends to it."""
    changed = plain(document)
    for path, value in changes.items():
        changed = _assigned(changed, path.split("."), plain(value), path)
    return changed


# Settings that say the same thing in different ways: setting one by path drops the others.
_ALTERNATIVES = ({"poison_rate", "poison_count", "dpr"}, {"sources", "source_count", "mapping"})


def _assigned(node: Any, keys: list[str], value: Any, path: str) -> Any:
    if not keys:
        return value
    key, *rest = keys
    if isinstance(node, list) or (node is None and key.isdigit()):
        items = node or []
        if not key.isdigit() or int(key) > len(items):
            raise InputError(f"{path}: {key!r} should be a list index from 0 to {len(items)}")
        index = int(key)
        item = _assigned(items[index] if index < len(items) else None, rest, value, path)
        return [*items[:index], item, *items[index + 1 :]]
    table = {"kind": node} if isinstance(node, str) else {} if node is None else node
    if not isinstance(table, dict):
        raise InputError(f"{path}: there is no {key!r} inside the value {node!r}")
    if key == "kind" and table.get("kind", value) != value and not path.startswith("protocol.kind"):
        return {"kind": value}  # the old method's settings mean nothing to the new one
    displaced = next((group for group in _ALTERNATIVES if key in group), {key}) - {key}
    kept = {name: item for name, item in table.items() if name not in displaced}
    inner = table.get(key)
    if key == "mapping" and not isinstance(inner, dict):
        inner = {}  # its keys are numbers, yet it is no list
    return kept | {key: _assigned(inner, rest, value, path)}


def _anchored(node: Any, folder: Path, key: str = "") -> Any:
    if isinstance(node, dict):
        return {name: _anchored(item, folder, name) for name, item in node.items()}
    if isinstance(node, list):
        return [_anchored(item, folder, key) for item in node]
    if not isinstance(node, str) or key == "label" or node in NAMED:
        return node
    file, colon, name = node.rpartition(":") if ".py:" in node else (node, "", "")
    takes_a_folder = key.endswith(("source", "paintings"))
    looks_like_a_path = bool(Path(file).suffix) or "/" in file or takes_a_folder
    found = looks_like_a_path and (folder / file).exists()
    return f"{folder / file}{colon}{name}" if found else node
