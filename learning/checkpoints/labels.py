"""The names of a model's classes, and which of them each class of the data is."""

import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import existing


def read_labels(path: str | Path) -> tuple[str, ...]:
    """A text file with one name a line, or JSON: a list, or a table to or from indices."""
    file = existing(path)
    if file.is_dir():
        raise InputError(f"'{path}' is a folder; class names come in a text or JSON file")
    try:
        content = file.read_bytes()
        text = content.decode(
            "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        )
        if text.lstrip().startswith(("[", "{")):
            return names_in(json.loads(text))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot read class names from '{path}': {error}") from None
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return tuple(name.strip() for name in lines[0].split(",")) if len(lines) == 1 else tuple(lines)


def names_in(labels: Any) -> tuple[str, ...]:
    if isinstance(labels, Mapping):
        if all(isinstance(index, int) for index in labels.values()):  # a `class_to_idx`
            labels = {index: name for name, index in labels.items()}
        labels = [labels[index] for index in sorted(labels, key=int)]
    return tuple(", ".join(name) if isinstance(name, list) else str(name) for name in labels)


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
