"""Where to start looking: images that share a value, in a few nearby pixels, too often."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad

_WINDOW = 3
_LEADS = 2
_MIN_EVIDENCE = 12.0
_BIN = 8


class Coding(NamedTuple):
    """Sorts the value of each pixel into bins. Values are alike if their bins are within reach."""

    codes: Tensor
    """uint8, [N, H, W]."""
    bins: int
    reach: int

    def alike(self, rows: Tensor) -> Tensor:
        """[bins, H, W]: how many of these images have a value like each bin's."""
        codes = self.codes.index_select(0, rows).long()
        counts = torch.zeros(self.bins, *codes.shape[1:])
        counts.scatter_add_(0, codes, torch.ones(()).expand(codes.shape))
        if not self.reach:
            return counts
        padded = pad(counts, (0, 0, 0, 0, self.reach, self.reach))
        return padded.unfold(0, 2 * self.reach + 1, 1).sum(3)


def codings(pixels: Tensor, brightness: Tensor) -> list[Coding]:
    """Exact colours show the rarest triggers; rough brightness survives noise and JPEG."""
    hashed = torch.zeros_like(brightness)
    for channel in pixels.unbind(3):
        hashed = hashed * 37 + channel  # wraps around at 256
    return [Coding(hashed, 256, 0), Coding(brightness // _BIN, 256 // _BIN, 1)]


class Scout:
    """Compares one agent's images of a label with the defender's, under one coding."""

    def __init__(self, coding: Coding, overall: Tensor, of_label: Tensor) -> None:
        """`overall` is the share of all the defender's images that are like each bin."""
        self._coding = coding
        self._usual = overall.maximum(coding.alike(of_label) / max(1, len(of_label)))

    def leads(self, rows: Tensor, fewest: int) -> Iterator[Tensor]:
        """Sets of places in `rows`, at least `fewest`, that may carry one trigger; best first."""
        codes = self._coding.codes.index_select(0, rows).long()
        seen = self._coding.alike(rows).gather(0, codes)
        expected = len(rows) * self._usual.gather(0, codes)
        excess = (seen - expected).clamp_(min=0)
        # The log-likelihood ratio of a Poisson count, for each pixel's most surprising value.
        evidence, witness = (seen * (excess / expected).log1p() - excess).max(0, keepdim=True)
        like = (codes - codes.gather(0, witness)).abs() <= self._coding.reach
        excess = excess.gather(0, witness)[0]
        nearby = avg_pool2d(evidence, _WINDOW, 1, _WINDOW // 2, divisor_override=1)[0]
        for _ in range(_LEADS):
            row, column = divmod(int(nearby.argmax()), nearby.shape[1])
            if nearby[row, column] < _MIN_EVIDENCE:
                return
            window = _around(row, column, _WINDOW // 2)
            weights = evidence[0][window]
            votes = (like[:, *window] * weights).sum((1, 2))
            count = int(excess[window].flatten()[weights.argmax()])
            yield votes.argsort(descending=True, stable=True)[: max(count, fewest)]
            nearby[_around(row, column, 2 * _WINDOW)] = 0


def _around(row: int, column: int, reach: int) -> tuple[slice, slice]:
    return (
        slice(max(0, row - reach), row + reach + 1),
        slice(max(0, column - reach), column + reach + 1),
    )
