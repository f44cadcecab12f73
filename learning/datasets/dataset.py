"""A loaded dataset."""

from dataclasses import dataclass
from functools import cached_property

from ..images import Images, Shape
from ..packing import digest


@dataclass(frozen=True)
class Dataset:
    train: Images
    test: Images
    classes: tuple[str, ...]

    @property
    def shape(self) -> Shape:
        return self.train.shape

    @cached_property
    def digest(self) -> str:
        """Identifies the content, whatever file it came from."""
        return digest(vars(self.train), digest(vars(self.test), repr(self.classes)))
