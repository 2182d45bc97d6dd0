"""A region's integer sums, and the one function that turns them into table columns.

A region is a row of int64: size; coordinate sums; feature sums; value sums; sums of squared values; lowest
coordinates; highest coordinates. Each pixel's value and square are cut into limbs (groups of 23 bits) that are summed
separately, so 2**40 pixels overflow none, and rows merge exactly in any order.

For objects and instances two more groups come before the lowest coordinates: sums of the unfiltered features, and the
*moments*, which are the sums of the products of two coordinates, in two limbs.

Last before the lowest coordinates come the channels of `measure.channels`, which the host fills in. Each has its count
of pixels that have a value, and the sums of those values and of their squares.
"""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline.algorithms.features import FeatureMap
from pipeline.base.jit import jit
from pipeline.base.limits import LIMB_BITS

MEASURED_WIDTH = 7  # columns of a measured channel: its count, two limbs of values and four of squares


@dataclass(frozen=True)
class SumLayout:
    """The columns of a region's row of sums. Each property `*_at` is the first column of a group."""

    ndim: int
    value_limbs: int
    square_limbs: int
    grids: tuple[float, ...]  # for each channel, the power of two that its values are rounded to
    for_objects: bool = False  # whether the row has the columns that a graph of objects and their shapes need
    measured: tuple[float, ...] = ()  # the grid of each measured channel
    has_features: bool = True  # instances are not filtered or merged, so they need no sums of features

    @classmethod
    def choose(
        cls,
        ndim: int,
        dtype: np.dtype,
        features: FeatureMap,
        for_objects: bool = False,
        measured: tuple[float, ...] = (),
    ) -> "SumLayout":
        """The layout with enough limbs for a pixel type."""
        if dtype.itemsize <= 2:
            return cls(ndim, 1, dtype.itemsize, (1.0,) * features.channels, for_objects, measured)
        # The finest grid on which every value with a legal feature fits two limbs.
        bounds = np.abs(features.offsets) + (features.limit + 1) / features.gains
        grids = [math.ldexp(1.0, math.frexp(bound)[1] - (2 * LIMB_BITS - 1)) for bound in bounds]
        grids = [grid if dtype.kind == "f" else max(grid, 1.0) for grid in grids]
        return cls(ndim, 2, 4, tuple(grids), for_objects, measured)

    @property
    def channels(self) -> int:
        return len(self.grids)

    @property
    def features_at(self) -> int:
        return 1 + self.ndim

    @property
    def values_at(self) -> int:
        return self.features_at + self.has_features * self.channels

    @property
    def squares_at(self) -> int:
        return self.values_at + self.channels * self.value_limbs

    @property
    def unfiltered_at(self) -> int:
        return self.squares_at + self.channels * self.square_limbs

    @property
    def moments_at(self) -> int:
        return self.unfiltered_at + self.for_objects * self.has_features * self.channels

    @property
    def measured_at(self) -> int:
        return self.moments_at + self.for_objects * 2 * len(self.axis_pairs)

    @property
    def lowest_at(self) -> int:
        """The columns before this one merge by addition."""
        return self.measured_at + MEASURED_WIDTH * len(self.measured)

    @property
    def highest_at(self) -> int:
        return self.lowest_at + self.ndim

    @property
    def width(self) -> int:
        return self.highest_at + self.ndim

    @property
    def axis_pairs(self) -> list[tuple[int, int]]:
        """The two axes of each moment."""
        return list(itertools.combinations_with_replacement(range(self.ndim), 2))

    @property
    def names(self) -> list[str]:
        """The names of the columns, under which a result stores them."""
        axes = "zyx"[-self.ndim :]
        channels, features = range(self.channels), range(self.has_features * self.channels)
        names = ["size", *(f"sum_{axis}" for axis in axes), *(f"mode_{c}" for c in features)]
        names += [f"value_{c}_{limb}" for c in channels for limb in range(self.value_limbs)]
        names += [f"square_{c}_{limb}" for c in channels for limb in range(self.square_limbs)]
        if self.for_objects:
            names += [f"feature_{c}" for c in features]
            names += [f"moment_{axes[a]}{axes[b]}_{limb}" for a, b in self.axis_pairs for limb in range(2)]
        for c in range(self.channels, self.channels + len(self.measured)):
            names += [f"count_{c}", f"value_{c}_0", f"value_{c}_1", *(f"square_{c}_{limb}" for limb in range(4))]
        return [*names, *(f"{end}_{axis}" for end in ("min", "max") for axis in axes)]

    def carry(self, sums: np.ndarray) -> None:
        """Carry between the limbs of the moments in (column, region). Until then they depend on where runs were cut."""
        low, high = (sums[self.moments_at + limb : self.measured_at : 2] for limb in range(2))
        high += low >> LIMB_BITS
        low &= 2**LIMB_BITS - 1

    def covariance(self, sums: np.ndarray) -> dict[tuple[int, int], np.ndarray]:
        """The covariance of the coordinates, by pair of axes, from sums of (column, region) that have been carried."""
        limbs = sums[self.moments_at : self.measured_at].reshape(len(self.axis_pairs), 2, -1)
        return {
            (a, b): _scatter(sums[0], _join(sums[1 + a][None]), _join(sums[1 + b][None]), _join(products)) / sums[0]
            for (a, b), products in zip(self.axis_pairs, limbs, strict=True)
        }

    def columns(self, sums: np.ndarray, steps_per_unit: float) -> dict[str, np.ndarray]:
        """The region table's columns, except `label`. `sums` is (width, regions)."""
        size = sums[0]
        axes = list(enumerate("zyx"[-self.ndim :]))
        table = {"size": size}
        table |= {f"centroid_{name}": sums[1 + a] / size for a, name in axes}
        table |= {f"min_{name}": sums[self.lowest_at + a] for a, name in axes}
        table |= {f"max_{name}": sums[self.highest_at + a] for a, name in axes}
        modes = enumerate(sums[self.features_at : self.values_at])
        table |= {f"mode_{c}": total / size / steps_per_unit for c, total in modes}
        stds = {}
        for c, grid in enumerate(self.grids):
            values = sums[self.values_at + c * self.value_limbs :][: self.value_limbs]
            squares = sums[self.squares_at + c * self.square_limbs :][: self.square_limbs]
            table[f"mean_{c}"], stds[f"std_{c}"] = _mean_and_std(size, values, squares, grid)
        for at, grid in enumerate(self.measured):
            c = self.channels + at
            columns = sums[self.measured_at + at * MEASURED_WIDTH :][:MEASURED_WIDTH]
            table[f"mean_{c}"], stds[f"std_{c}"] = measured_mean_and_std(columns, grid)
        return table | stds


def measured_mean_and_std(sums: np.ndarray, grid: float) -> tuple[np.ndarray, np.ndarray]:
    """A measured channel's mean and deviation, from its columns of sums. Both are NaN where it has no value."""
    mean, std = _mean_and_std(np.maximum(sums[0], 1), sums[1:3], sums[3:], grid)
    return np.where(sums[0], mean, np.nan), np.where(sums[0], std, np.nan)


def mean_of_limbs(count: np.ndarray, low: np.ndarray, high: np.ndarray, grid: float) -> np.ndarray:
    """The mean of some values from two limbs of their sum, and NaN where there are none."""
    return np.where(count, (high * 2.0**LIMB_BITS + low) / np.maximum(count, 1) * grid, np.nan)


def _mean_and_std(
    size: np.ndarray, values: np.ndarray, squares: np.ndarray, grid: float
) -> tuple[np.ndarray, np.ndarray]:
    total = _join(values)
    return total.rounded / size * grid, np.sqrt(
        np.maximum(_scatter(size, total, total, _join(squares)), 0) / size
    ) * grid


class _Total(NamedTuple):
    """A sum that may be too large for int64."""

    rounded: np.ndarray  # to float64
    wrapped: np.ndarray  # exact modulo 2**64


def _join(limbs: np.ndarray) -> _Total:
    rounded = limbs[-1].astype(np.float64)
    wrapped = limbs[-1]
    for limb in limbs[-2::-1]:
        rounded, wrapped = rounded * 2.0**LIMB_BITS + limb, (wrapped << LIMB_BITS) + limb
    return _Total(rounded, wrapped)


def _scatter(size: np.ndarray, a: _Total, b: _Total, products: _Total) -> np.ndarray:
    """The sum of (a - mean a) * (b - mean b), without the cancellation of the textbook formula."""
    return _scatter_of(size, *a, *b, *products)


@jit
def _scatter_of(
    sizes: np.ndarray,
    a: np.ndarray,
    wrapped_a: np.ndarray,
    b: np.ndarray,
    wrapped_b: np.ndarray,
    products: np.ndarray,
    wrapped_products: np.ndarray,
) -> np.ndarray:
    """Around integers near the means the products are small, so arithmetic modulo 2**64 gives them exactly."""
    out = np.empty(len(sizes))
    for at, size in enumerate(sizes):
        mean_b = b[at] / size
        pivot_a, pivot_b = np.uint64(np.int64(np.rint(a[at] / size))), np.uint64(np.int64(np.rint(mean_b)))
        rest_a = np.uint64(wrapped_a[at]) - np.uint64(size) * pivot_a
        rest_b = np.uint64(wrapped_b[at]) - np.uint64(size) * pivot_b
        around = np.uint64(wrapped_products[at]) - pivot_a * np.uint64(wrapped_b[at]) - pivot_b * rest_a
        exact = np.int64(around) - np.int64(rest_a) * (np.int64(rest_b) / size)
        rough = products[at] - a[at] * mean_b
        out[at] = exact if abs(rough) < 2.0**62 else rough
    return out
