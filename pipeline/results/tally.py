"""The tally by which a layer is checked against its table, without reading either again."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np


class Tally(NamedTuple):
    """Of a layer's pixels: how many are not 0, and the sum of their values modulo 2**64. A table gives the same."""

    pixels: int
    label_sum: int

    @classmethod
    def of(cls, labels: np.ndarray | Sequence[int], sizes: np.ndarray | Sequence[int]) -> "Tally":
        """From some labels, and the pixels that each one has."""
        labels, sizes = np.asarray(labels, np.uint64), np.asarray(sizes, np.uint64)
        return cls(int(sizes[labels != 0].sum()), int((labels * sizes).sum()))

    @classmethod
    def of_pixels(cls, labels: np.ndarray) -> "Tally":
        """From the pixels themselves."""
        return cls(int(np.count_nonzero(labels)), int(labels.sum(dtype=np.uint64)))

    @classmethod
    def total(cls, tallies: Iterable[Sequence[int]]) -> "Tally":
        """The tally of a whole, from those of its shares."""
        pixels, label_sum = map(sum, zip((0, 0), *tallies, strict=True))
        return cls(pixels, label_sum % 2**64)
