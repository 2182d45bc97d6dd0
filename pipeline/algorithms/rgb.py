"""Conversion from L*u*v* features back to the nearest 8-bit sRGB."""

import numpy as np

from pipeline.algorithms.features import MASKED
from pipeline.algorithms.luv import KNEE, LINEAR, SLOPE, TO_XYZ, WHITE
from pipeline.base.jit import jit

BINS = 2**12  # of linear light, each narrower than the step between two values
MIDPOINTS = np.append((LINEAR[1:] + LINEAR[:-1]) / 2**21, np.inf)
FIRST_VALUES = MIDPOINTS.searchsorted(np.arange(BINS + 1) / BINS).astype(np.uint8)
FROM_XYZ = np.linalg.inv(TO_XYZ)


def to_rgb(features: np.ndarray, steps_per_unit: float) -> np.ndarray:
    """The colours of features. Both have the channel axis first. Masked pixels become 0."""
    planes = features[(slice(None), *[None] * (4 - features.ndim))]
    out = np.empty(planes.shape, np.uint8)
    _convert(planes, steps_per_unit, FROM_XYZ, MIDPOINTS, FIRST_VALUES, out)
    return out.reshape(features.shape)


@jit
def _convert(
    features: np.ndarray, steps: float, matrix: np.ndarray, midpoints: np.ndarray, firsts: np.ndarray, out: np.ndarray
) -> None:
    """A row at a time, so that the loop with the divisions has no look-up, and is vectorized."""
    width = features.shape[3]
    luv, xyz = np.empty((3, width)), np.empty((3, width))
    for plane, row in np.ndindex(features.shape[1:3]):
        for c in range(3):
            for i in range(width):
                luv[c, i] = features[c, plane, row, i]
        for i in range(width):
            lightness = max(luv[0, i] / steps, 1e-9)
            root = (lightness + 16) / 116
            y = lightness / SLOPE if lightness <= KNEE * SLOPE else root * root * root
            u = luv[1, i] / steps / (13 * lightness) + WHITE[0] / 2**24
            v = max(luv[2, i] / steps / (13 * lightness) + WHITE[1] / 2**24, 1e-9)
            xyz[0, i], xyz[1, i], xyz[2, i] = y * 9 * u / (4 * v), y, y * (12 - 3 * u - 20 * v) / (4 * v)
        for c in range(3):
            to_x, to_y, to_z = matrix[c, 0], matrix[c, 1], matrix[c, 2]
            for i in range(width):
                linear = to_x * xyz[0, i] + to_y * xyz[1, i] + to_z * xyz[2, i]
                value = firsts[np.uint64(min(max(linear, 0.0), 1.0) * BINS)]
                out[c, plane, row, i] = (value + (midpoints[value] < linear)) * (luv[0, i] != MASKED)
