"""Poisoning the data of a client that knows nothing of Backfire."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from ...agents import Attackers
from ...agents.tactics import PoisonedData
from ...learning.errors import InputError
from .examples import Channels, Examples


class Poisoned(Dataset):
    """A client's data as an attacker would train on it. The same seed gives the same attack.

    `data` is a dataset or a pair of arrays, and its items keep their form. `attack` is an
    `Attackers` or its settings. `mean` and `std` say how the images were normalised, if they
    were. `transform`, such as an augmentation, is applied to each image after the trigger.
    """

    def __init__(
        self,
        data: Any,
        attack: Any,
        *,
        classes: int,
        seed: int = 0,
        mean: Channels = 0.0,
        std: Channels = 1.0,
        transform: Callable[[Any], Any] | None = None,
    ) -> None:
        settings = Attackers.parse(attack)
        _check_needs(settings)
        self._examples, self._transform = Examples(data, mean, std), transform
        share = self._examples.read()
        if not 0 <= share.labels.min() <= share.labels.max() < classes:
            raise InputError(f"the labels should be from 0 to {classes - 1}")
        self.attacker = settings.enlist(
            share, classes=classes, pool_size=len(share), seed=seed, group=0, member=0
        )
        rows = torch.cat(self.attacker.poison).sort().values
        self.rows: list[int] = rows.tolist()
        """Those that carry the trigger, or a decoy of it."""
        self._stamped = self.attacker.contribute(share)[rows]
        self._places = {row: place for place, row in enumerate(self.rows)}

    def __len__(self) -> int:
        return len(self._examples.items)

    def __getitem__(self, index: Any) -> Any:
        examples, row = self._examples, range(len(self))[index]
        item = examples.items[row]
        if (place := self._places.get(row)) is not None:
            image = examples.image(self._stamped.pixels[place])
            item = examples.changed(item, image, int(self._stamped.labels[place]))
        if self._transform:
            item = examples.changed(item, self._transform(examples.image_of(item)))
        return item

    def arrays(self) -> tuple[Any, ...]:
        """New arrays of all the images and labels, or tensors if those were given."""
        items = (self[row] for row in range(len(self)))
        columns = zip(*(i.values() if isinstance(i, dict) else i for i in items), strict=True)
        return tuple((torch if torch.is_tensor(each[0]) else np).stack(each) for each in columns)


def _check_needs(settings: Attackers) -> None:
    if not isinstance(settings.tactic, PoisonedData):
        raise InputError(f"{settings.tactic.name} changes the training, so it needs a scenario")
    for need, name in settings.needs.items():
        if need != "a surrogate":
            raise InputError(f"{name} needs {need}, which only a scenario can give")
    for name in ("dpr", "share"):
        if getattr(settings, name) is not None:
            raise InputError(f"{name} is a share of all clients' data; use poison_rate instead")
    if settings.count != 1:
        raise InputError("this poisons one client; wrap each attacker's data, with its own seed")
