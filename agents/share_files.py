"""Reading each agent's image indices from a file, in the forms that people save them in."""

import csv
import json
import re
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from ..learning.datasets.arrays import open_npz
from ..learning.errors import InputError
from ..learning.files import read_text

Listed = dict[str, np.ndarray]
"""Indices by the name that the file gives each agent."""

SUFFIXES = (".json", ".csv", ".tsv", ".txt", ".npz")
_AGENT_COLUMN = re.compile(r"(agent|client|partition|user|node)[ _-]?(id)?|cid", re.IGNORECASE)
_INDEX_COLUMN = re.compile(r".*(index|indices|idx)|(row|image|sample)[ _-]?(id)?|id", re.IGNORECASE)
_NOBODY = "-1"


def read_shares(path: Path, images: int) -> Listed:
    """Disjoint indices below `images`. Names that differ only by a number go in its order."""
    if (suffix := path.suffix.lower()) not in SUFFIXES:
        raise InputError(f"a file of shares should end in one of {', '.join(SUFFIXES)}: '{path}'")
    if suffix == ".npz":
        with open_npz(path, "shares") as arrays:
            return _checked(_from_lists({k: v.tolist() for k, v in arrays.items()}, images), images)
    text = read_text(path)
    try:
        if suffix == ".json":
            return _checked(_from_lists(json.loads(text), images), images)
        return _checked(_from_table(_cells(text), images), images)
    except (ValueError, csv.Error) as error:
        raise InputError(f"cannot read shares from '{path}': {error}") from None


def is_defender(name: str) -> bool:
    return name.lower() in ("defender", "server")


def _from_lists(given: Any, images: int) -> dict[str, Any]:
    if isinstance(given, dict) and len(given) == 1:  # such as an .npz file's only array
        (only,) = given.values()
        if not _is_flat(only) or len(only) == images:
            return _from_lists(only, images)
    if isinstance(given, dict):
        return given
    if not isinstance(given, list):
        raise InputError("it should hold a list of indices for each agent")
    if given and _is_flat(given):
        return _from_owners(given, images)
    return {str(number): rows for number, rows in enumerate(given)}


def _cells(text: str) -> list[list[str]]:
    lines = [line.lstrip("# ") for line in text.splitlines() if line.strip()]
    delimiter = next((mark for mark in "\t;," if mark in text), " ")
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    cells = [[cell.strip() for cell in row] for row in rows if any(row)]
    titled = len(cells) > 1 and not any(cells[0][1:]) and any(cells[1][1:])
    cells = cells[1:] if titled and not _is_number(cells[0][0]) else cells
    columns = filter(any, zip_longest(*cells, fillvalue=""))
    return [list(row) for row in zip(*columns, strict=True)]


def _from_table(rows: list[list[str]], images: int) -> dict[str, Any]:
    if not rows:
        return {}
    first = rows[0]
    numbered_columns = ["", *map(str, range(len(first) - 1))]  # as pandas heads a plain table
    if first == numbered_columns or not any(map(_is_number, first)):
        return _from_columns(first, rows[1:], images)
    if len(first) == 1:
        return _from_owners([row[0] for row in rows], images)
    if len(first) == 2:
        owners, indices = sorted(zip(*rows, strict=True), key=lambda column: len(set(column)))
        if len(set(owners)) < len(rows):
            return _grouped(owners, indices)
    if not _is_number(first[0]):
        return _grouped(*zip(*((row[0], cell) for row in rows for cell in row[1:]), strict=True))
    return {str(number): row for number, row in enumerate(rows)}


def _from_columns(header: list[str], rows: list[list[str]], images: int) -> dict[str, Any]:
    if not all(header[1:]) or len(set(header)) < len(header):
        raise InputError(f"each column needs a heading of its own, but they are {header!r:.80}")
    columns = {name: [row[place] for row in rows] for place, name in enumerate(header)}
    line_names = columns.pop("", None)  # what pandas adds
    agent = next(filter(_AGENT_COLUMN.fullmatch, columns), None)
    if agent is None and line_names and not all(map(_is_number, line_names)):
        return {row[0]: row[1:] for row in rows}
    if agent is None:
        return columns
    owners = columns.pop(agent)
    if index := next(filter(_INDEX_COLUMN.fullmatch, columns), None):
        return _grouped(owners, columns[index])
    return _grouped(owners, line_names) if line_names else _from_owners(owners, images)


def _from_owners(owners: Sequence[Any], images: int) -> dict[str, Any]:
    if len(owners) != images:
        raise InputError(
            f"a single list should name the agent of each of the {images} training images, "
            f"but it has {len(owners)} entries"
        )
    return _grouped(owners, range(images))


def _grouped(owners: Iterable[Any], indices: Iterable[Any]) -> dict[str, Any]:
    groups: dict[str, list[Any]] = {}
    for owner, index in zip(owners, indices, strict=True):
        # A cell may hold a whole list, as "[4, 8, 15]".
        inner = re.split(r"[\s,]+", index.strip("[]")) if isinstance(index, str) else [index]
        name = f"{float(owner):.15g}" if _is_number(owner) else str(owner)
        groups.setdefault(name, []).extend(inner)
    groups.pop(_NOBODY, None)
    words = [name for name in groups if not _is_number(name) and not is_defender(name)]
    if "" in words or (words and any(map(_is_number, groups))):
        raise InputError(f"{min(words)!r:.40} stands where an agent's number or name should")
    return groups


def _is_flat(given: Any) -> bool:
    return isinstance(given, list) and not any(isinstance(item, list | dict) for item in given)


def _is_number(cell: Any) -> bool:
    return bool(re.fullmatch(r"[-+]?\d+\.?\d*(e[-+]?\d+)?", str(cell), re.IGNORECASE))


def _checked(listed: dict[str, Any], images: int) -> Listed:
    shares = {name: _indices(name, listed[name], images) for name in _in_order(list(listed))}
    if not shares:
        raise InputError("it lists no agent")
    counts = np.bincount(np.concatenate(list(shares.values())), minlength=images)
    if counts.max() > 1:
        image = int((counts > 1).argmax())
        holders = [repr(name) for name, rows in shares.items() if image in rows]
        raise InputError(f"image {image} is listed more than once, for {' and '.join(holders[:2])}")
    return shares


def _in_order(names: list[str]) -> list[str]:
    """Sorted keys put "10" before "2"."""
    others = [name for name in names if not is_defender(name)]
    defender = [name for name in names if is_defender(name)]
    if len({re.sub(r"\d+", "#", name) for name in others}) == 1:
        others.sort(key=lambda name: [int(digits) for digits in re.findall(r"\d+", name)])
    return defender + others


def _indices(name: str, cells: Any, images: int) -> np.ndarray:
    if not isinstance(cells, list):
        raise InputError(f"{name!r} should be a list of indices")
    cells = [cell for cell in cells if cell != ""]
    for cell in cells:
        if not (_is_number(cell) and float(cell).is_integer()):
            raise InputError(f"{name!r} lists {cell!r:.40}, which is no index")
        if not 0 <= float(cell) < images:
            raise InputError(
                f"{name!r} lists image {float(cell):.15g}, "
                f"but the training images are 0 to {images - 1}"
            )
    return np.array([float(cell) for cell in cells]).astype(np.int64)
