"""Arithmetic on all the updates, a block of columns at a time.

A block fits the processor's cache and is all that is ever copied. Its width depends on the number
of clients alone and one thread works on it, so the number of threads changes no rounding.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from typing import TypeVar

import torch
from torch import Tensor

from ...learning.devices import keep_to_one_thread, torch_threads

T = TypeVar("T")

_CPU_BLOCK, _GPU_BLOCK = 2**18, 2**24
_NARROWEST = 256
_STRIPE = 32


def each_block(updates: Tensor, work: Callable[[slice], T]) -> Iterator[T]:
    """What `work` makes of each span of columns, in order."""
    clients, columns = updates.shape
    width = max(_NARROWEST, (_CPU_BLOCK if updates.is_cpu else _GPU_BLOCK) // clients)
    spans = [slice(start, start + width) for start in range(0, max(1, columns), width)]
    threads = min(torch.get_num_threads(), len(spans)) if updates.is_cpu else 1
    with torch_threads(1):
        if threads == 1:
            yield from map(work, spans)
            return
        with ThreadPoolExecutor(threads, "aggregator", keep_to_one_thread) as pool:
            yield from pool.map(work, spans)


def total(updates: Tensor, work: Callable[[slice], Tensor]) -> Tensor:
    return reduce(Tensor.add_, each_block(updates, work))


def merge(
    updates: Tensor, work: Callable[[Tensor], tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    """`work` turns a block into a value for each column, which are joined, and a tally, summed."""
    merged = updates.new_empty(updates.shape[1])

    def fill(span: slice) -> Tensor:
        merged[span], tally = work(updates[:, span])
        return tally.double()

    return merged, total(updates, fill)


def weighted_sum(weights: Tensor, updates: Tensor) -> Tensor:
    weights = weights.to(updates)
    return torch.cat(list(each_block(updates, lambda span: weights @ updates[:, span])))


def norms(updates: Tensor) -> Tensor:
    """In float64, where the square of no float32 overflows."""
    return total(updates, lambda span: _lengths(updates[:, span].double()).square()).sqrt()


def products(updates: Tensor, vector: Tensor) -> Tensor:
    """Each update's inner product with the vector, in float64."""
    return total(updates, lambda span: updates[:, span].double() @ vector[span].double())


def gram(updates: Tensor, offset: Tensor | None = None) -> Tensor:
    """The inner products of the updates, with `offset` added to each: float64, on the CPU."""

    def block(span: slice) -> Tensor:
        values = updates[:, span].double()
        return values if offset is None else values + offset[span].double()

    return _gram(updates, block)


def centred_gram(updates: Tensor) -> Tensor:
    """Inner products about a point among the updates, so that a common offset costs no precision.

    The point is the row of median length in each block. One huge update would drag a mean away.
    """

    def block(span: slice) -> Tensor:
        values = updates[:, span].to(torch.float64, copy=True)
        middle = _lengths(values).argsort(stable=True).narrow(0, (len(values) - 1) // 2, 1)
        return values.sub_(values.index_select(0, middle))

    return _gram(updates, block)


def squared_distances(updates: Tensor) -> Tensor:
    inner = centred_gram(updates)
    return (inner.diag()[:, None] + inner.diag() - 2 * inner).clamp(min=0)


def cosines(inner: Tensor) -> Tensor:
    """From a Gram matrix. A vector of zeros is at right angles to every other."""
    lengths = inner.diag().sqrt()
    return (inner / lengths.outer(lengths)).nan_to_num(0).clamp(-1, 1)


def sorted_columns(block: Tensor) -> Tensor:
    """Each column in ascending order, as a row: [columns, clients]."""
    rows = block.T.clone(memory_format=torch.contiguous_format)
    if not rows.is_cpu:
        return rows.sort(dim=1).values
    rows.numpy().sort(axis=1)  # vectorised: it beats every selection in NumPy and torch
    return rows


def _lengths(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1)


def _gram(updates: Tensor, block: Callable[[slice], Tensor]) -> Tensor:
    clients = len(updates)
    stripe = max(_STRIPE, clients // 8) if updates.is_cpu else clients

    def lower_half(span: slice) -> Tensor:
        values = block(span)
        inner = values.new_zeros(clients, clients)
        for start in range(0, clients, stripe):
            end = start + stripe
            inner[start:end, :end] = values[start:end] @ values[:end].T
        return inner

    inner = total(updates, lower_half).cpu()
    return inner.tril() + inner.tril(-1).T
