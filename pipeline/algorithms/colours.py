"""Colour histograms: pixels of up to three bytes as 24-bit codes.

k-means on such an image runs over one histogram of the codes, so its passes need not read the image again.
"""

import numpy as np

from pipeline.algorithms.features import Pixels
from pipeline.base.jit import inline, jit

CODES = 2**24


def fits(channels: int, dtype: str) -> bool:
    """Whether a pixel fits a code."""
    return channels * np.dtype(dtype).itemsize <= 3


def count(pixels: Pixels, histogram: np.ndarray) -> None:
    """Add the pixels that are not masked to a histogram by code."""
    _count(*_flat(pixels), histogram)


def look_up(pixels: Pixels, table: np.ndarray) -> np.ndarray:
    """Each pixel's entry in a table by code, or 0 where it is masked."""
    out = np.zeros(pixels.values.shape[:-1], table.dtype)
    _look_up(*_flat(pixels), table, out.reshape(-1))
    return out


def decode(codes: np.ndarray, channels: int, dtype: str) -> Pixels:
    """The pixels that the codes stand for, as one row."""
    octets = codes.astype("<u4").view(np.uint8).reshape(-1, 4)[:, : channels * np.dtype(dtype).itemsize]
    return Pixels(octets.flatten().view(dtype).reshape(1, 1, -1, channels))


def _flat(pixels: Pixels) -> tuple[np.ndarray, np.ndarray]:
    octets = pixels.values.reshape(-1, pixels.values.shape[-1]).view(np.uint8)
    return octets, np.empty(0, bool) if pixels.valid is None else pixels.valid.reshape(-1)


@inline
def _code(octets: np.ndarray, p: int) -> np.uint32:
    """The code of pixel `p`. A pixel of under three bytes repeats its last byte."""
    last = octets.shape[1] - 1
    return np.uint32(octets[p, 0] | octets[p, min(1, last)] << 8 | octets[p, last] << 16)


@jit
def _count(octets: np.ndarray, valid: np.ndarray, histogram: np.ndarray) -> None:
    for p in range(len(octets)):
        if not len(valid) or valid[p]:
            histogram[_code(octets, p)] += 1


@jit
def _look_up(octets: np.ndarray, valid: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    for p in range(len(octets)):
        if not len(valid) or valid[p]:
            out[p] = table[_code(octets, p)]
