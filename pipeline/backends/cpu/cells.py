"""The growth of cells and the sums of their compartments on the CPU, by the rules in `algorithms.growth`."""

import numpy as np

from pipeline.algorithms.growth import (
    CELL_WIDTH,
    MARK_BITS,
    MEMBRANE,
    MEMBRANE_AT,
    NUCLEUS,
    NUCLEUS_AT,
    TOO_LARGE_AT,
    Growth,
)
from pipeline.algorithms.measuring import per_grid_of, to_steps
from pipeline.algorithms.sums import LIMB_BITS
from pipeline.base.geometry import Box
from pipeline.base.jit import inline, jit

_LIMB = 2**LIMB_BITS - 1


def grow(instances: np.ndarray, box: Box, growth: Growth, allowed: np.ndarray | None) -> np.ndarray:
    """Give each pixel of a box the number of its cell. Keys of 32 bits are faster, and are used where they suffice."""
    cells, bits = np.empty(box.shape, np.uint32), int(instances.max()).bit_length()
    far = growth.limit + 1 << bits  # the key where no instance is in reach; a sum stays under twice as much
    key = np.int32 if far <= 2**30 else np.int64
    axes = zip(growth.reach, growth.weights, strict=True)
    costs = tuple((np.arange(-reach, reach + 1) ** 2 * weight << bits).astype(key) for reach, weight in axes)
    allowed = np.ones(box.shape, bool) if allowed is None else allowed
    _grow(instances, box.start, costs, growth.reach, key(far), bits, allowed, cells)
    return cells


def mark_compartments(cells: np.ndarray, instances: np.ndarray, box: Box, core: Box, ndim: int) -> np.ndarray:
    """Mark the pixels of the cells within a core."""
    marks, inner = np.zeros_like(cells), core.within(box)
    _mark(cells, instances, box.start, inner.start, inner.stop, ndim == 3, marks)
    return marks


def sum_compartments(marks: np.ndarray, values: np.ndarray, grids: tuple[float, ...], count: int) -> np.ndarray:
    """Add up the values of the marked pixels."""
    sums = np.zeros((count, len(grids), CELL_WIDTH), np.int64)
    per_grid = per_grid_of(values.dtype, grids)
    _add(marks.reshape(-1), values.reshape(-1, len(grids)), per_grid, sums)
    return sums


@inline
def _lower(keys: np.ndarray, others: np.ndarray, more: int) -> None:
    for x in range(len(keys)):
        keys[x] = min(keys[x], keys.dtype.type(others[x] + more))


@inline
def _along_x(
    numbers: np.ndarray, start: int, costs: np.ndarray, far: int, padded: np.ndarray, keys: np.ndarray
) -> None:
    """Find the least keys of a row. `padded` has room for the row, with far keys within reach on either side."""
    own = padded[len(costs) // 2 :]
    for x in range(len(numbers)):
        own[x] = numbers[x] if numbers[x] else far
    keys[:] = far
    for step in range(len(costs)):
        _lower(keys, padded[start + step :], costs[step])


@jit
def _grow(
    instances: np.ndarray,
    start: tuple,
    costs: tuple,
    reach: tuple,
    far: int,
    bits: int,
    allowed: np.ndarray,
    cells: np.ndarray,
) -> None:
    """Go through the rows once. Rings hold the keys of the rows and the planes that are within reach.

    A key's lowest `bits` are its number. `costs` has, for each axis, what each step within reach adds to a key.
    """
    depth, height, width = cells.shape
    key = costs[0].dtype
    rows = np.empty((2 * reach[1] + 1, width), key)
    planes = np.empty((min(2 * reach[0] + 1, len(instances)), height if reach[0] else 1, width), key)
    padded = np.full(instances.shape[2] + 2 * reach[2], far, key)
    keys = np.empty(width, key)
    for z in range(max(start[0] - reach[0], 0), start[0] + depth + reach[0]):
        next_row = max(start[1] - reach[1], 0)
        for y in range(height):
            if z < len(instances):
                first, stop = max(start[1] + y - reach[1], 0), min(start[1] + y + reach[1] + 1, instances.shape[1])
                for row in range(next_row, stop):
                    _along_x(instances[z, row], start[2], costs[2], far, padded, rows[row % len(rows)])
                next_row = stop
                in_plane = planes[z % len(planes), y % planes.shape[1]]
                in_plane[:] = far
                for row in range(first, stop):
                    _lower(in_plane, rows[row % len(rows)], costs[1][row - start[1] - y + reach[1]])
            done = z - reach[0]  # the plane whose neighbours are all in the ring
            if done < start[0]:
                continue
            keys[:] = far
            for plane in range(max(done - reach[0], 0), min(z + 1, len(instances))):
                _lower(keys, planes[plane % len(planes), y % planes.shape[1]], costs[0][plane - done + reach[0]])
            free, out = allowed[done - start[0], y], cells[done - start[0], y]
            for x in range(width):
                out[x] = keys[x] & (1 << bits) - 1 if keys[x] < (far if free[x] else 1 << bits) else 0


@jit
def _mark(
    cells: np.ndarray, instances: np.ndarray, origin: tuple, start: tuple, stop: tuple, is_3d: bool, marks: np.ndarray
) -> None:
    depth, height, width = cells.shape
    outside, padded = np.zeros(width, np.uint32), np.zeros(width + 2, np.uint32)
    for z in range(start[0], stop[0]):
        for y in range(start[1], stop[1]):
            row, nuclei, out = cells[z, y], instances[origin[0] + z, origin[1] + y, origin[2] :], marks[z, y]
            above = cells[z, y - 1] if y > 0 else outside
            below = cells[z, y + 1] if y + 1 < height else outside
            front = (cells[z - 1, y] if z > 0 else outside) if is_3d else row
            back = (cells[z + 1, y] if z + 1 < depth else outside) if is_3d else row
            left, middle, right = padded[:-2], padded[1:-1], padded[2:]
            for x in range(width):
                middle[x] = row[x]
            for x in range(np.uint64(start[2]), np.uint64(stop[2])):
                cell = row[x]
                differs = (cell ^ left[x]) | (cell ^ right[x]) | (cell ^ above[x]) | (cell ^ below[x])
                differs |= (cell ^ front[x]) | (cell ^ back[x])
                out[x] = cell << MARK_BITS | NUCLEUS * (nuclei[x] != 0) | MEMBRANE * (differs != 0) if cell else 0


@inline
def _with(totals: tuple[int, int, int], counts: bool, low: int, high: int) -> tuple[int, int, int]:
    """Add a value to a count and two limbs, if it counts."""
    return totals[0] + counts, totals[1] + counts * low, totals[2] + counts * high


@inline
def _add_to(sums: np.ndarray, row: int, channel: int, at: int, totals: tuple[int, int, int]) -> None:
    sums[row, channel, at] += totals[0]
    sums[row, channel, at + 1] += totals[1]
    sums[row, channel, at + 2] += totals[2]


@jit
def _add(marks: np.ndarray, values: np.ndarray, per_grid: np.ndarray | None, sums: np.ndarray) -> None:
    """Add up each run of one cell in registers. The limbs are as in `measuring`."""
    stop, one = np.uint64(0), np.uint64(1)
    while stop < len(marks):
        start, cell = stop, np.int64(marks[stop]) >> MARK_BITS
        while stop < len(marks) and marks[stop] >> MARK_BITS == cell:
            stop += one
        row = np.uint64(cell - 1)
        for channel in range(values.shape[1] if cell else 0):
            square_0 = square_1 = square_2 = square_3 = np.int64(0)
            whole = nucleus = membrane = (0, 0, 0)
            for pixel in range(start, stop):
                steps, counts, is_too_large = to_steps(values[pixel, channel], per_grid, channel)
                if not counts:
                    sums[row, channel, TOO_LARGE_AT] += is_too_large
                    continue
                high, low = steps >> LIMB_BITS, steps & _LIMB
                middle = (low * low >> LIMB_BITS) + 2 * high * low
                top = (middle >> LIMB_BITS) + high * high
                whole = _with(whole, True, low, high)
                nucleus = _with(nucleus, marks[pixel] & NUCLEUS != 0, low, high)
                membrane = _with(membrane, marks[pixel] & MEMBRANE != 0, low, high)
                square_0 += low * low & _LIMB
                square_1 += middle & _LIMB
                square_2 += top & _LIMB
                square_3 += top >> LIMB_BITS
            _add_to(sums, row, channel, 0, whole)
            _add_to(sums, row, channel, 3, (square_0, square_1, square_2))
            sums[row, channel, 6] += square_3
            _add_to(sums, row, channel, NUCLEUS_AT, nucleus)
            _add_to(sums, row, channel, MEMBRANE_AT, membrane)
