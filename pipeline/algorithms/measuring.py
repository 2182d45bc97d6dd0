"""Measure labels on the host, for every back end: the sums of a channel's values, moments, and columns of shape.

Floats are only added, multiplied, divided and rooted, in a fixed order, so every machine gives the same bits.
"""

import itertools
import math
from collections.abc import Mapping

import numpy as np

from pipeline.algorithms.run_lengths import WORD, RunLengths
from pipeline.algorithms.sums import LIMB_BITS, SumLayout
from pipeline.base.geometry import Box, Vec
from pipeline.base.jit import inline, jit, trailing_zeros
from pipeline.base.limits import MAX_AXIS

_LIMB = 2**LIMB_BITS - 1
_LARGEST = 2.0 ** (2 * LIMB_BITS - 1)  # steps of a value that two limbs hold

SHAPE_COLUMNS = ("compactness", "axis_major", "axis_minor")  # of a table, which `shape_features` needs

_SWEEPS = {2: 1, 3: 6}  # of Jacobi's method, by the number of axes; each one squares the error


def add_values(labels: np.ndarray, values: np.ndarray, grid: float, sums: np.ndarray, column: int) -> bool:
    """Add each value that is not NaN to the row `label - 1` of `sums`. The label 0 counts nowhere.

    The `MEASURED_WIDTH` columns from `column` on get the count, the values and their squares, in steps of `grid`.
    Returns False if a value is too large for them.
    """
    flat = np.ascontiguousarray(labels, np.uint32).reshape(-1), np.ascontiguousarray(values).reshape(-1)
    return _add_values(*flat, per_grid_of(values.dtype, (grid,)), sums, column)


def per_grid_of(dtype: np.dtype, grids: tuple[float, ...]) -> np.ndarray | None:
    """Give each channel's steps for a value of 1, or None if the values are steps already and fit one limb.

    Loops that are compiled for None do far less.
    """
    return None if dtype in (np.uint8, np.uint16) and set(grids) == {1} else 1 / np.array(grids)


@inline
def to_steps(value: float, per_grid: np.ndarray | None, channel: int) -> tuple[np.int64, bool, bool]:
    """Round a value. Returns its steps, whether they count, and whether they are too large. NaN is neither."""
    if per_grid is None:
        return np.int64(value), True, False
    rounded = np.floor(np.float64(value) * per_grid[channel] + 0.5)
    if abs(rounded) <= _LARGEST:
        return np.int64(rounded), True, False
    return np.int64(0), False, not np.isnan(rounded)


@jit
def _add_values(labels: np.ndarray, values: np.ndarray, per_grid: np.ndarray | None, sums: np.ndarray, at: int) -> bool:
    """Add up each run of equal labels in registers."""
    stop, one = np.uint64(0), np.uint64(1)
    while stop < len(labels):
        start, label = stop, labels[stop]
        while stop < len(labels) and labels[stop] == label:
            stop += one
        if label == 0:
            continue
        count = lows = highs = square_0 = square_1 = square_2 = square_3 = np.int64(0)
        for pixel in range(start, stop):
            steps, counts, is_too_large = to_steps(values[pixel], per_grid, 0)
            if is_too_large:
                return False
            if not counts:
                continue
            high, low = steps >> LIMB_BITS, steps & _LIMB
            middle = (low * low >> LIMB_BITS) + 2 * high * low
            top = (middle >> LIMB_BITS) + high * high
            count += 1
            lows += low
            highs += high
            square_0 += low * low & _LIMB
            square_1 += middle & _LIMB
            square_2 += top & _LIMB
            square_3 += top >> LIMB_BITS
        for column, total in enumerate((count, lows, highs, square_0, square_1, square_2, square_3)):
            sums[label - 1, at + column] += total
    return True


def add_places(runs: RunLengths, box: Box, layout: SumLayout, sums: np.ndarray) -> np.ndarray:
    """Fill in the size, coordinate sums, bounds and any moments of a box's fragments, in (fragment, column) of 0.

    Returns each fragment's first pixel, as (axis, fragment).
    """
    sums[:, layout.lowest_at : layout.highest_at] = MAX_AXIS
    at = layout.moments_at if layout.for_objects else 0
    return _add_places(runs.starts, runs.values, box.start, box.shape[2], layout.ndim, layout.lowest_at, at, sums)


def shape_columns(layout: SumLayout, sums: np.ndarray, areas: np.ndarray, face_areas: Vec) -> dict[str, np.ndarray]:
    """The axes and the compactness. `areas` are those of the borders, in the units of `face_areas`."""
    variances = np.maximum(_eigenvalues(layout.covariance(sums), layout.ndim), 0)
    # A ball of radius r has a variance of r² / (ndim + 2) along any axis.
    major, minor = (np.sqrt(4 * (layout.ndim + 2) * each) for each in (variances.max(axis=0), variances.min(axis=0)))
    # In units of a pixel's side along x, a face across that axis has the same measure as the pixel.
    pixel = math.prod(face_areas[2] / area for area in face_areas[-layout.ndim :])
    size, border = sums[0] * pixel, areas * (pixel / face_areas[2])
    if layout.ndim == 2:
        compactness = 4 * math.pi * size / (border * border)
    else:
        compactness = 36 * math.pi * size * size / (border * border * border)
    return {"axis_major": major, "axis_minor": minor, "compactness": compactness}


def shape_features(table: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Two measures from 0 to 1 for k-means and the SVM. `aspect` is low for what is long and thin."""
    aspect = (table["axis_minor"] + 1) / (table["axis_major"] + 1)  # the axes of one pixel are 0
    return {"compactness": table["compactness"], "aspect": aspect}


def _eigenvalues(upper: dict[tuple[int, int], np.ndarray], ndim: int) -> np.ndarray:
    """The eigenvalues of symmetric matrices, as (value, matrix), by Jacobi's method. LAPACK's vary by build."""
    m = {frozenset(pair): values for pair, values in upper.items()}
    for _, (p, q) in itertools.product(range(_SWEEPS[ndim]), itertools.combinations(range(ndim), 2)):
        pp, qq, pq = frozenset([p]), frozenset([q]), frozenset([p, q])
        half = (m[qq] - m[pp]) / 2
        below = half + np.copysign(np.sqrt(half * half + m[pq] * m[pq]), half)
        tangent = np.clip(m[pq] / np.where(below == 0, 1, below), -1, 1)
        cosine = 1 / np.sqrt(tangent * tangent + 1)
        m[pp], m[qq], m[pq] = m[pp] - tangent * m[pq], m[qq] + tangent * m[pq], np.zeros_like(half)
        for r in set(range(ndim)) - {p, q}:
            rp, rq = frozenset([r, p]), frozenset([r, q])
            m[rp], m[rq] = cosine * (m[rp] - tangent * m[rq]), cosine * (m[rq] + tangent * m[rp])
    return np.array([m[frozenset([axis])] for axis in range(ndim)])


@inline
def _add_limbs(sums: np.ndarray, row: int, column: int, value: int) -> None:
    sums[row, column] += value & 2**LIMB_BITS - 1
    sums[row, column + 1] += value >> LIMB_BITS


@inline
def _add_span(
    sums: np.ndarray, row: int, axis: int, ndim: int, lowest_at: int, low: int, high: int, count: int
) -> None:
    sums[row, 1 + axis] += (low + high) * count >> 1
    sums[row, lowest_at + axis] = min(sums[row, lowest_at + axis], low)
    sums[row, lowest_at + ndim + axis] = max(sums[row, lowest_at + ndim + axis], high)


@inline
def _add_moments(sums: np.ndarray, row: int, at: int, ndim: int, z: int, y: int, x: int, count: int) -> None:
    steps = count * (count - 1) >> 1
    xs, squares = count * x + steps, x * (count * x + 2 * steps) + steps * (2 * count - 1) // 3
    if ndim == 3:
        _add_limbs(sums, row, at, count * z * z)
        _add_limbs(sums, row, at + 2, count * z * y)
        _add_limbs(sums, row, at + 4, z * xs)
    plane_at = at + 6 * (ndim - 2)  # the moments of y and x come last
    _add_limbs(sums, row, plane_at, count * y * y)
    _add_limbs(sums, row, plane_at + 2, y * xs)
    _add_limbs(sums, row, plane_at + 4, squares)


@jit
def _add_places(
    starts: np.ndarray, values: np.ndarray, origin: tuple, width: int, ndim: int, lowest: int, at: int, sums: np.ndarray
) -> np.ndarray:
    """`lowest` is the first column of the bounds, and `at` that of the moments, or 0 for none."""
    run, firsts = 0, np.zeros((3, len(sums)), np.int64)
    for z in range(origin[0], origin[0] + starts.shape[0]):
        for y in range(origin[1], origin[1] + starts.shape[1]):
            for word in range(starts.shape[2]):
                left, length = 0, min(WORD, width - word * WORD)
                ends = np.int64(starts[z - origin[0], y - origin[1], word]) >> 1 | 1 << length - 1
                while ends:
                    right = trailing_zeros(ends) + 1
                    if values[run]:
                        row, count, x = np.uint64(values[run] - 1), right - left, origin[2] + word * WORD + left
                        if not sums[row, 0]:
                            firsts[0, row], firsts[1, row], firsts[2, row] = z, y, x
                        sums[row, 0] += count
                        if ndim == 3:
                            _add_span(sums, row, 0, ndim, lowest, z, z, count)
                        _add_span(sums, row, ndim - 2, ndim, lowest, y, y, count)
                        _add_span(sums, row, ndim - 1, ndim, lowest, x, x + count - 1, count)
                        if at:
                            _add_moments(sums, row, at, ndim, z, y, x, count)
                    run, left, ends = run + 1, right, ends & ends - 1
    return firsts
