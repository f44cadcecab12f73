"""The Flower apps, and the engine that runs them in this process."""

from ... import learning as _  # noqa: F401  (its network switches must precede Flower's import)
