"""Progress bars on stderr, for work that takes more than a moment."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(title: str, items: Iterable[Any] | None = None, *, total: float | None = None) -> tqdm:
    """A bar over `items`, or one to `update` by hand. It shows in terminals and notebooks only."""
    watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(
        items,
        title,
        total,
        leave=False,
        delay=0.5,
        disable=not watched,
        bar_format="{desc:<28} {percentage:3.0f}% |{bar:30}| {elapsed} < {remaining}{postfix}",
    )
