"""A table of text as Markdown or LaTeX, and a frame as CSV. Users' text stays text in each."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from pandas import DataFrame

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # at the start of a row, these two would be read as part of the line break
    "*": "{*}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    "†": r"\dag{}",
    "‡": r"\ddag{}",
    "α": r"$\alpha$",
    "β": r"$\beta$",
    "ε": r"$\varepsilon$",
    "λ": r"$\lambda$",
}


class Sheet(NamedTuple):
    """A table for people to read."""

    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    stubs: int
    """How many leading columns name the row."""
    note: str = ""

    def to_markdown(self) -> str:
        def escaped(text: str) -> str:
            return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", _one_line(text))

        header, *body = ([*map(escaped, row)] for row in (self.headers, *self.rows))
        rule = [":--"] * self.stubs + ["--:"] * (len(header) - self.stubs)
        table = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *body))
        return f"**{escaped(self.title)}**\n\n{table}\n\n{escaped(self.note)}".rstrip() + "\n"

    def to_latex(self) -> str:
        """A float that needs the booktabs package."""

        def escaped(text: str) -> str:
            plain = _one_line(text).translate(str.maketrans(_LATEX))
            return re.sub(r"([-',])(?=\1)", r"\1{}", plain)  # two in a row would be a ligature

        header, *body = (
            " & ".join(map(escaped, row)) + r" \\" for row in (self.headers, *self.rows)
        )
        sides = "l" * self.stubs + "r" * (len(self.headers) - self.stubs)
        lines = [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{escaped(f'{self.title}. {self.note}')}}}",
            rf"\begin{{tabular}}{{{sides}}}",
            *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
            r"\end{tabular}",
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"


def to_csv(frame: "DataFrame") -> bytes:
    """With the byte-order mark that Excel needs, and no cell that it would run as a formula."""

    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[-=+@]", cell) else cell

    safe = frame.rename(columns=inert).map(inert)
    return safe.to_csv(index=False, lineterminator="\n").encode("utf-8-sig")


def _one_line(text: str) -> str:
    """With a space for each run of blanks and control characters, which TeX would obey."""
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip()
