"""The height map on which instances are split: a capped Euclidean distance transform in integers, then smoothed."""

import math

import numpy as np

from pipeline.base.geometry import Vec
from pipeline.base.jit import inline, jit

CAP = 2**14  # the greatest distance; it fits uint16, and a sum of two squared distances fits int32


def smoothed_distance(inside: np.ndarray, axes: int, steps: Vec, radii: Vec) -> np.ndarray:
    """Each pixel's distance to the nearest pixel that is not `inside`, at most `CAP`, averaged over a box. In uint16.

    Only the last `axes` of (z, y, x) count. Neighbours along an axis are `steps` apart, at most `CAP`. The box's mean
    is taken along one axis after another, and the pixels on the array's edge repeat beyond it. All rounds down.
    """
    depth, height, width = inside.shape
    # The array as (outer, along, inner), for a loop along z or along y.
    views = ((1, depth, height * width), inside.shape)
    source = np.multiply(inside, np.uint16(CAP), order="C")
    target = np.empty_like(source)
    _distance_along(source.reshape(views[3 - axes]), steps[3 - axes])
    _distance_across(source, steps[1] if axes == 3 else CAP, steps[2], target)
    for axis in range(3 - axes, 2):
        source, target = target, source
        _mean_along(source.reshape(views[axis]), radii[axis], target.reshape(views[axis]))
    _mean_along_rows(target.reshape(-1, width), radii[2])
    return target


@jit
def _distance_along(distances: np.ndarray, step: int) -> None:
    """Turn 0 and `CAP` into the distance to a 0 along the middle axis, by a sweep in each direction."""
    for lines in distances:
        for i in range(1, len(lines)):
            _lower(lines[i], lines[i - 1], step)
        for i in range(len(lines) - 2, -1, -1):
            _lower(lines[i], lines[i + 1], step)


@jit
def _distance_across(along: np.ndarray, step_y: int, step_x: int, distances: np.ndarray) -> None:
    """Extend the distances along the first axis to y and x, by trying every offset that is shorter than `CAP`."""
    depth, height, width = along.shape
    reach_y, reach_x = (CAP - 1) // step_y, min((CAP - 1) // step_x, width - 1)
    squares, least = np.empty(width, np.int32), np.empty(width, np.int32)
    for z in range(depth):
        for y in range(height):
            squares[:] = CAP**2
            for other in range(max(y - reach_y, 0), min(y + reach_y + 1, height)):
                row, extra = along[z, other], ((other - y) * step_y) ** 2
                for x in range(width):
                    squares[x] = min(squares[x], np.int32(np.int32(row[x]) * np.int32(row[x]) + extra))
            for x in range(width):
                least[x] = squares[x]
            for offset in range(1, reach_x + 1):
                _lower(least[offset:], squares[:-offset], (offset * step_x) ** 2)
                _lower(least[:-offset], squares[offset:], (offset * step_x) ** 2)
            row = distances[z, y]
            for x in range(width):
                row[x] = np.int32(math.sqrt(least[x]))  # exact, since a float64 root is correctly rounded


@inline
def _lower(values: np.ndarray, others: np.ndarray, extra: int) -> None:
    for i in range(len(values)):
        values[i] = min(np.int32(values[i]), np.int32(others[i] + extra))


@jit
def _mean_along(source: np.ndarray, radius: int, means: np.ndarray) -> None:
    """The moving average along the middle axis."""
    outer, length, inner = source.shape
    for i in range(outer):
        sums = np.zeros(inner, np.int32)
        for j in range(-radius - 1, radius):
            _add(sums, source[i, min(max(j, 0), length - 1)])
        for j in range(length):
            entering, leaving = source[i, min(j + radius, length - 1)], source[i, max(j - radius - 1, 0)]
            for k in range(inner):
                sums[k] += np.int32(entering[k]) - np.int32(leaving[k])
            _divide(sums, 2 * radius + 1, means[i, j])


@jit
def _mean_along_rows(rows: np.ndarray, radius: int) -> None:
    """The moving average along each row, in place."""
    width = rows.shape[1]
    padded, sums = np.empty(width + 2 * radius, np.uint16), np.empty(width, np.int32)
    for i in range(len(rows)):
        row, middle = rows[i], padded[radius:]
        for x in range(radius):
            padded[x], middle[width + x] = row[0], row[width - 1]
        for x in range(width):
            middle[x], sums[x] = row[x], 0
        for offset in range(2 * radius + 1):
            _add(sums, padded[offset:])
        _divide(sums, 2 * radius + 1, row)


@inline
def _add(sums: np.ndarray, values: np.ndarray) -> None:
    for i in range(len(sums)):
        sums[i] += values[i]


@inline
def _divide(sums: np.ndarray, count: int, quotients: np.ndarray) -> None:
    """Integer division as a product, which is faster. The half keeps a rounding error from changing the result."""
    inverse = 1 / count
    for i in range(len(sums)):
        quotients[i] = np.int32((sums[i] + 0.5) * inverse)
