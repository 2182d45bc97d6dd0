"""A region's integer sums, and the one function that turns them into table columns.

A region is a row of int64: size; coordinate sums; feature sums; value sums; sums of squared values; lowest
coordinates; highest coordinates. Each pixel's value and square are cut into limbs (groups of 23 bits) that are summed
separately, so 2**40 pixels overflow none, and rows merge exactly in any order.
"""

import math
from dataclasses import dataclass

import numpy as np

from pipeline.algorithms.features import FeatureMap

LIMB_BITS = 23


@dataclass(frozen=True)
class SumLayout:
    """The columns of a region's row of sums. Each property `*_at` is the first column of a group."""

    ndim: int
    value_limbs: int
    square_limbs: int
    grids: tuple[float, ...]  # for each channel, the power of two that its values are rounded to

    @classmethod
    def choose(cls, ndim: int, dtype: np.dtype, features: FeatureMap) -> "SumLayout":
        """The layout with enough limbs for a pixel type."""
        if dtype.itemsize <= 2:
            return cls(ndim, 1, dtype.itemsize, (1.0,) * features.channels)
        # The finest grid on which every value with a legal feature fits two limbs.
        bounds = np.abs(features.offsets) + (features.limit + 1) / features.gains
        grids = [math.ldexp(1.0, math.frexp(bound)[1] - (2 * LIMB_BITS - 1)) for bound in bounds]
        return cls(ndim, 2, 4, tuple(grid if dtype.kind == "f" else max(grid, 1.0) for grid in grids))

    @property
    def channels(self) -> int:
        return len(self.grids)

    @property
    def features_at(self) -> int:
        return 1 + self.ndim

    @property
    def values_at(self) -> int:
        return self.features_at + self.channels

    @property
    def squares_at(self) -> int:
        return self.values_at + self.channels * self.value_limbs

    @property
    def lowest_at(self) -> int:
        """The columns before this one merge by addition."""
        return self.squares_at + self.channels * self.square_limbs

    @property
    def highest_at(self) -> int:
        return self.lowest_at + self.ndim

    @property
    def width(self) -> int:
        return self.highest_at + self.ndim

    def columns(self, sums: np.ndarray, steps_per_unit: float) -> dict[str, np.ndarray]:
        """The region table's columns, except `label`. `sums` is (width, regions)."""
        size = sums[0]
        axes = list(enumerate("zyx"[-self.ndim :]))
        table = {"size": size}
        table |= {f"centroid_{name}": sums[1 + a] / size for a, name in axes}
        table |= {f"min_{name}": sums[self.lowest_at + a] for a, name in axes}
        table |= {f"max_{name}": sums[self.highest_at + a] for a, name in axes}
        table |= {f"mode_{c}": sums[self.features_at + c] / size / steps_per_unit for c in range(self.channels)}
        stds = {}
        for c, grid in enumerate(self.grids):
            values = sums[self.values_at + c * self.value_limbs :][: self.value_limbs]
            squares = sums[self.squares_at + c * self.square_limbs :][: self.square_limbs]
            mean, std = _moments(size, values, squares)
            table[f"mean_{c}"], stds[f"std_{c}"] = mean * grid, std * grid
        return table | stds


def _join(limbs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The number that the limbs make: rounded to float64, and exact modulo 2**64."""
    rounded, wrapped = limbs[-1].astype(np.float64), limbs[-1]
    for limb in limbs[-2::-1]:
        rounded, wrapped = rounded * 2.0**LIMB_BITS + limb, (wrapped << LIMB_BITS) + limb
    return rounded, wrapped


def _moments(size: np.ndarray, values: np.ndarray, squares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean and population standard deviation, without the cancellation of E[v²] - E[v]²."""
    total, total_wrapped = _join(values)
    square, square_wrapped = _join(squares)
    mean = total / size
    # Around an integer near the mean the squares are small, so arithmetic modulo 2**64 gives them exactly.
    pivot = np.rint(mean).astype(np.int64)
    rest = total_wrapped - size * pivot
    scatter = square_wrapped - pivot * (total_wrapped + rest) - rest * (rest / size)
    rough = square - total * mean
    return mean, np.sqrt(np.maximum(np.where(rough < 2.0**62, scatter, rough), 0) / size)
