"""Conversion from 8-bit sRGB to CIE L*u*v* (D65). Every back end uses these integer tables:

    linear = LINEAR[value]                                          20 fraction bits
    X, Y, Z = MATRIX @ linear >> 12                                 24 fraction bits
    L = LIGHTNESS[Y >> 12], interpolated by the low 12 bits of Y    16 fraction bits
    u = 13 L ((4 X << 24) // (X + 15 Y + 3 Z) - WHITE[0]) >> 24     and v, with 9 Y and WHITE[1]
    feature = (value * gain + (1 << 35)) >> 36

No table entry is within 1e-6 of a rounding tie, so the last bits of a host's `pow` and `cbrt` cannot change one.
"""

import numpy as np

TO_XYZ = np.array([[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]])
KNEE = (6 / 29) ** 3
SLOPE = (29 / 3) ** 3


def unrounded_tables() -> tuple[np.ndarray, np.ndarray]:
    """LINEAR and LIGHTNESS before they are rounded to integers."""
    level = np.arange(256) / 255
    linear = np.where(level <= 0.04045, level / 12.92, ((level + 0.055) / 1.055) ** 2.4)
    luminance = np.arange(4098) / 4096
    lightness = np.where(luminance <= KNEE, luminance * SLOPE, 116 * np.cbrt(luminance) - 16)
    return linear * 2**20, lightness * 2**16


LINEAR, LIGHTNESS = (np.rint(table).astype(np.int64) for table in unrounded_tables())
MATRIX = np.rint(TO_XYZ * 2**16).astype(np.int64)
_X, _Y, _Z = MATRIX.sum(axis=1)
WHITE = (np.array([4 * _X, 9 * _Y]) << 24) // (_X + 15 * _Y + 3 * _Z)


def gain(steps_per_unit: float) -> int:
    """The fixed-point factor that turns L*u*v* values into feature steps."""
    return round(steps_per_unit * 2**20)
