"""Add up a channel's values by label on the host, in the limbs of `sums`. It serves every back end."""

import numpy as np

from pipeline.algorithms.sums import LIMB_BITS
from pipeline.base.jit import jit

_LIMB = 2**LIMB_BITS - 1
_LARGEST = 2.0 ** (2 * LIMB_BITS - 1)


def add_values(labels: np.ndarray, values: np.ndarray, grid: float, sums: np.ndarray, column: int) -> bool:
    """Add each value that is not NaN to the row `label - 1` of `sums`. The label 0 counts nowhere.

    The `MEASURED_WIDTH` columns from `column` on get the count, the values and their squares, in steps of `grid`.
    Returns False if a value is too large for them.
    """
    flat = np.ascontiguousarray(labels, np.uint32).reshape(-1), np.ascontiguousarray(values, np.float64).reshape(-1)
    return _add_values(*flat, 1 / grid, sums, column)


@jit
def _add_values(labels: np.ndarray, values: np.ndarray, per_grid: float, sums: np.ndarray, at: int) -> bool:
    for p in range(len(labels)):
        if labels[p] == 0 or np.isnan(values[p]):
            continue
        steps = np.floor(values[p] * per_grid + 0.5)
        if abs(steps) > _LARGEST:
            return False
        row, high, low = np.uint64(labels[p] - 1), np.int64(steps) >> LIMB_BITS, np.int64(steps) & _LIMB
        middle = (low * low >> LIMB_BITS) + 2 * high * low
        top = (middle >> LIMB_BITS) + high * high
        sums[row, at] += 1
        sums[row, at + 1] += low
        sums[row, at + 2] += high
        sums[row, at + 3] += low * low & _LIMB
        sums[row, at + 4] += middle & _LIMB
        sums[row, at + 5] += top & _LIMB
        sums[row, at + 6] += top >> LIMB_BITS
    return True
