"""How the training images are dealt out."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from pydantic import PositiveFloat
from torch import Generator, Tensor

from ..learning.methods import Method


class Partition(Method):
    role = "partition"

    @abstractmethod
    def __call__(self, labels: Tensor, sizes: Sequence[int], rng: Generator) -> list[Tensor]:
        """Disjoint rows for each agent, the defender first, as many as `sizes` says."""


class Iid(Partition):
    """Every share is a uniform sample."""

    kind = "iid"

    def __call__(self, labels: Tensor, sizes: Sequence[int], rng: Generator) -> list[Tensor]:
        return list(torch.randperm(len(labels), generator=rng)[: sum(sizes)].split(list(sizes)))


class Dirichlet(Partition):
    """Each agent but the defender favours some classes (Hsu et al., 2019). Sizes stay as set."""

    kind = "dirichlet"

    alpha: PositiveFloat = 0.5
    """Small values give each agent few classes; large ones approach IID."""

    def __call__(self, labels: Tensor, sizes: Sequence[int], rng: Generator) -> list[Tensor]:
        order = torch.randperm(len(labels), generator=rng)
        shares, rest = [order[: sizes[0]]], order[sizes[0] :]
        stock = [rest[labels[rest] == label] for label in labels.unique()]
        draws = np.random.default_rng(int(torch.randint(2**62, (), generator=rng)))
        for size in sizes[1:]:
            taste = draws.dirichlet(np.full(len(stock), self.alpha))
            counts = _fill(size, taste, np.array([len(rows) for rows in stock]), draws)
            share = torch.cat([rows[:count] for rows, count in zip(stock, counts, strict=True)])
            stock = [rows[count:] for rows, count in zip(stock, counts, strict=True)]
            shares.append(share[torch.randperm(size, generator=rng)])
        return shares


def _fill(size: int, taste: np.ndarray, stock: np.ndarray, draws: np.random.Generator) -> list[int]:
    """Images to take from each class, turning to the next favourites when one runs out."""
    counts = np.zeros_like(stock)
    while missing := size - counts.sum():
        weights = (taste + 1e-12) * (counts < stock)
        counts = np.minimum(counts + draws.multinomial(missing, weights / weights.sum()), stock)
    return counts.tolist()
