"""Data sources: a known name, an `.npz` file, an image folder or an IDX folder."""

from .dataset import Dataset, per_class
from .framing import Framing
from .named import NAMED
from .sources import Data

__all__ = ["NAMED", "Data", "Dataset", "Framing", "per_class"]
