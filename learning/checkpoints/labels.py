"""The names of a model's classes, and which of them each class of the data is."""

import ast
import csv
import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import existing, read_text


def read_labels(path: str | Path) -> tuple[str, ...]:
    """One name a line, or in JSON or Python a list, or a table to or from indices."""
    if existing(path).is_dir():
        raise InputError(f"'{path}' is a folder; class names come in a text or JSON file")
    text = read_text(path).strip()
    try:
        names = names_in(_literal(text)) if re.search(r"\A\[|^\s*\{", text, re.M) else _lines(text)
    except (ValueError, TypeError, RecursionError, csv.Error) as error:
        raise InputError(f"cannot read class names from '{path}': {error}") from None
    if not names or not all(names):
        raise InputError(f"'{path}' has no name for class {(*names, '').index('')}")
    return names


def _literal(text: str) -> Any:
    try:
        found = json.loads(text)
    except ValueError as error:
        try:
            found = ast.literal_eval(text)  # ImageNet's names are passed around as Python has them
        except (SyntaxError, ValueError):
            raise error from None
    return found.get("id2label", found) if isinstance(found, dict) else found


def _lines(text: str) -> tuple[str, ...]:
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if len(lines) == 1:
        lines = next(csv.reader([lines[0].rstrip(",;")], delimiter=max(",;\t", key=text.count)))
    numbered = [re.fullmatch(rf"{index}[\s,;:]+(.+)", line) for index, line in enumerate(lines)]
    names = [match[1] for match in numbered if match]
    if len(set(names)) < len(lines):  # not numbered, or the number is the name, as in "0 km"
        names = lines
    return tuple(name.strip().strip('"') for name in names)


def names_in(labels: Any) -> tuple[str, ...]:
    if isinstance(labels, Mapping):
        if all(isinstance(index, int) for index in labels.values()):  # a `class_to_idx`
            labels = {index: name for name, index in labels.items()}
        labels = [labels[index] for index in sorted(labels, key=int)]
    return tuple(
        ", ".join(name) if isinstance(name, list) else "" if name is None else str(name).strip()
        for name in labels
    )


def align(
    of_data: Sequence[str], of_model: Sequence[str], count: int
) -> tuple[list[int], tuple[str, ...]]:
    """The model's index for each class of the data, and names for all its `count` classes.

    Classes pair by name where all the names agree, and otherwise by order or by number.
    """
    if of_model and len(of_model) != count:
        raise InputError(f"there are {len(of_model)} class names but the model has {count} classes")
    # ImageNet's names list synonyms. A whole name outranks a synonym.
    known = {_plain(part): i for i, name in enumerate(of_model) for part in name.split(",")}
    # Folders may keep the numbers that `read_labels` takes off, as in "10 stop".
    known |= {_plain(f"{index} {name}"): index for index, name in enumerate(of_model)}
    known |= {_plain(name): index for index, name in enumerate(of_model)}
    matched = {i: known[_plain(name)] for i, name in enumerate(of_data) if _plain(name) in known}
    stranger = next((name for i, name in enumerate(of_data) if i not in matched), None)
    numbers = [int(name) for name in of_data if name.isdecimal() and int(name) < count]
    if len(set(matched.values())) == len(of_data):
        indices = list(matched.values())
    elif len(of_data) == count:
        if stranger and any(place != index for place, index in matched.items()):
            raise InputError(
                f"the data's class {stranger!r} is not among the model's names, and the others "
                "are in another order; rename it, or list the model's classes with --classes"
            )
        indices = list(range(count))
    elif len(numbers) == len(of_data):
        indices = numbers
    else:
        raise InputError(
            f"the model has {count} classes but the data has {len(of_data)}; give images of the "
            "model's own classes, and with --classes their names in the model's order"
        )
    names = dict(zip(indices, of_data, strict=True))
    return indices, tuple(of_model or (names.get(index, str(index)) for index in range(count)))


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()
