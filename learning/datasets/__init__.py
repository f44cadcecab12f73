"""Data sources: a known name or an `.npz` file."""

from .dataset import Dataset
from .named import NAMED
from .sources import Data

__all__ = ["NAMED", "Data", "Dataset"]
