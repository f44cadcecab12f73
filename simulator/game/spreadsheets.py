"""Rows and numbers from a CSV file, in the forms that spreadsheets save them."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ...learning.errors import InputError

_SEPARATORS = ",;\t|"
_TITLE_ROWS = 50
_LARGEST = 1e100


def _grammar(decimal: str, group: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{group} '’]\d{{3}})+"
    return re.compile(rf"[-+]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?")


_BY_DECIMAL_MARK = {".": _grammar(".", ","), ",": _grammar(",", ".")}


class Row(NamedTuple):
    line: int
    cells: dict[str, str]

    def error(self, message: str | Exception) -> InputError:
        return InputError(f"line {self.line}: {message}")


def read_rows(text: str, required: Sequence[str], optional: Sequence[str]) -> tuple[list[Row], str]:
    """The rows under the header, and the separator. Other columns are left out."""
    separator, header_line, header = _find_header(text, required)
    wanted = {_key(name): name for name in (*required, *optional)}
    columns = {place: wanted[key] for place, key in enumerate(header) if key in wanted}
    for place, name in columns.items():
        if header.index(header[place]) != place:
            raise InputError(f"line {header_line}: there are two columns called {name}")
    rows = []
    for line, fields in _records(text, separator):
        if line <= header_line or not any(fields):
            continue
        row = Row(line, {name: "".join(fields[at : at + 1]) for at, name in columns.items()})
        if any(fields[len(header) :]):
            hint = "; quote any text or number that holds one" * (separator == ",")
            raise row.error(f"it has more {separator!r} separators than the header{hint}")
        if any(_key(cell) != _key(name) for name, cell in row.cells.items()):  # a header again
            rows.append(row)
    return rows, separator


class Numbers:
    """Reads a file's numbers. One such as 1,234 follows the decimal mark that the others show."""

    def __init__(self, texts: Iterable[str], separator: str) -> None:
        readings = map(_readings, set(texts))
        marks = {mark for each in readings if len(each) == 1 for mark in each}
        self._mark = next(iter(marks)) if len(marks) == 1 else None
        self._plain = not marks and separator == ","

    def __call__(self, text: str) -> float:
        readings = _readings(text)
        values = set(readings.values())
        if not values or max(map(abs, values)) > _LARGEST:
            raise InputError(f"should be a finite number, not {text!r}" if text else "is empty")
        if len(values) == 1:
            return values.pop()
        if mark := self._mark or ("." if self._plain and "." in text else None):
            return readings[mark]
        small, large = sorted(values, key=abs)
        raise InputError(
            f"{text!r} could be {small:g} or {large:g}; write {small:.4f} or {large:.0f}"
        )


def _readings(text: str) -> dict[str, float]:
    """The value under each decimal mark that makes sense of it."""
    text = unicodedata.normalize("NFKC", text).translate(str.maketrans("−–", "--")).lstrip("'")
    scale = 100 if text.endswith("%") else 1
    text = re.sub(r"^\((.*)\)$", r"-\1", text.removesuffix("%").strip())
    return {
        mark: float(re.sub(rf"[^-+\deE{mark}]", "", text).replace(",", ".")) / scale
        for mark, grammar in _BY_DECIMAL_MARK.items()
        if grammar.fullmatch(text)
    }


def _find_header(text: str, required: Sequence[str]) -> tuple[str, int, list[str]]:
    top, nearest = "\n".join(text.split("\n", _TITLE_ROWS)[:_TITLE_ROWS]), (0, list(required))
    for separator in _SEPARATORS:
        for line, fields in _records(top, separator):
            header = list(map(_key, fields))
            missing = [name for name in required if _key(name) not in header]
            if not missing:
                return separator, line, header
            nearest = min(nearest, (line, missing), key=lambda each: len(each[1]))
    line, missing = nearest
    fault = f"line {line}: the header lacks {' and '.join(missing)}" if line else "it has no header"
    raise InputError(f"{fault}; the columns should be {','.join(required)}")


def _records(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line, and its cells without stray spaces."""
    reader, line = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True), 1
    try:
        for fields in reader:
            yield line, [" ".join(unicodedata.normalize("NFC", cell).split()) for cell in fields]
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {line}: {error}; is a quotation mark left open?") from None


def _key(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())
