"""The sums of a zone's rows on the CPU."""

import numpy as np

from pipeline.algorithms.measuring import per_grid_of, to_steps
from pipeline.algorithms.sums import LIMB_BITS
from pipeline.base.geometry import Box
from pipeline.base.jit import jit


def sum_rows(
    labels: np.ndarray, rows: np.ndarray, values: np.ndarray, grids: tuple[float, ...], place: Box, inside: np.ndarray
) -> np.ndarray:
    """Add up the values of a zone by row."""
    totals = np.zeros((rows.max(), len(grids), 4), np.int64)
    _add(labels, rows, values, per_grid_of(values.dtype, grids), place.start, inside, totals)
    return totals


@jit
def _add(
    labels: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
    per_grid: np.ndarray | None,
    start: tuple,
    inside: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Add up each run of one label in registers."""
    one, width = np.uint64(1), np.uint64(inside.shape[2])
    for z, y in np.ndindex(inside.shape[:2]):
        line, samples = labels[start[0] + z, start[1] + y, start[2] :], values[start[0] + z, start[1] + y, start[2] :]
        marks, stop = inside[z, y], np.uint64(0)
        while stop < width:
            first, label, is_inside = stop, line[stop], marks[stop]
            while stop < width and line[stop] == label and marks[stop] == is_inside:
                stop += one
            for channel in range(values.shape[3] if is_inside and rows[label] else 0):
                count = lows = highs = np.int64(0)
                own = totals[rows[label] - 1, channel]
                for x in range(first, stop):
                    steps, counts, is_too_large = to_steps(samples[x, channel], per_grid, channel)
                    if not counts:
                        own[3] += is_too_large
                        continue
                    count, lows, highs = count + 1, lows + (steps & 2**LIMB_BITS - 1), highs + (steps >> LIMB_BITS)
                own[0], own[1], own[2] = own[0] + count, own[1] + lows, own[2] + highs
