"""Logarithms and powers from sums, products and quotients alone, so that every machine gives the same bits.

Those of NumPy and of the C library differ in their last bit between processors. These are slow, and fill tables.
"""

import numpy as np

_LN_2, _LN_10 = 0.6931471805599453, 2.302585092994046
_TERMS = 20  # of each series, which is then as precise as float64


def log10(values: np.ndarray) -> np.ndarray:
    """The logarithms to base 10 of positive values."""
    fractions, exponents = np.frexp(np.asarray(values, np.float64))
    ratio = (2 * fractions - 1) / (2 * fractions + 1)  # ln(x) is 2 artanh((x - 1) / (x + 1))
    series = np.zeros_like(ratio)
    for term in reversed(range(_TERMS)):
        series = series * (ratio * ratio) + 1 / (2 * term + 1)
    return (2 * ratio * series + (exponents - 1) * _LN_2) / _LN_10


def exp10(values: np.ndarray) -> np.ndarray:
    """10 to the power of each value."""
    natural = np.asarray(values, np.float64) * _LN_10
    exponents = np.floor(natural / _LN_2)
    rest, series = natural - exponents * _LN_2, np.ones_like(natural)
    for term in range(_TERMS, 0, -1):
        series = series * rest / term + 1
    return np.ldexp(series, exponents.astype(np.int32))


def optical_densities(white: float, levels: int) -> np.ndarray:
    """The optical density of each value under `levels`, against a white. The value 0 counts as 1."""
    return log10(white / np.arange(levels).clip(1))
