"""The largest inputs that are accepted. Each is checked before the work that it would cause."""

from .errors import InputError

TEXT_BYTES = 64 << 20
"""A scenario, study, game, payoff table, partition or list of classes."""
ARRAY_BYTES = 16 << 30
"""The pixels of a dataset, or the weights in a file, once unpacked."""
IMAGE_PIXELS = 150_000_000
"""One image file, before it is resized."""
IMAGE_SIDE = 2048
"""The side that images are resized or cropped to."""
CLASSES = 10_000
AGENTS = 100_000
ROUNDS = 1_000_000
"""Federated rounds, or epochs."""
REPEATS = 1000
"""Runs of one detector in an audit."""
RUNS = 20_000
"""In a study or a game, seeds included."""
STRATEGIES = 200
"""For each side of a game."""
WORKERS = 1024
"""Workers, or threads of one job."""


def check_limit(amount: int, limit: int, what: str) -> None:
    """`what` follows the number in the message, as in "runs in the grid"."""
    if amount > limit:
        raise InputError(f"{amount:,} {what} are too many; the limit is {limit:,}")


def check_bytes(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise InputError(f"{what} would take {in_units(amount)}; the limit is {in_units(limit)}")


def in_units(size: float) -> str:
    """A number of bytes, such as `1.5 GiB`."""
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{round(size, 1):g} {unit}"
        size /= 1024
    return f"{size:,.1f} TiB"
