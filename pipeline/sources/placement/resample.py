"""Change an image's pixel size, for `input.resolution`.

A new pixel is the mean of the source pixels that it covers, weighted by area. The grids start at the same corner, and
their ratio is a fraction, so the weights are integers. Sums are in integers, or in float64 in a fixed order. A pixel
therefore has the same value in whatever window it is read.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from pipeline.algorithms.features import Pixels
from pipeline.algorithms.tiles import Resampling
from pipeline.base.geometry import Box, Grid, Vec, ceil_div, vec
from pipeline.sources.raster import Destination

MOST_COARSER = 1000  # it also bounds a ratio's numerator and denominator, so that sums fit int64
MOST_FINER = 16
_VALUES = 2**22  # of the source that are read at once
_GPU_VALUES = 2**24  # where a GPU may decode them, which pays only for many tiles


def as_ratio(ratio: float) -> Fraction:
    """A ratio of pixel sizes as a fraction, to within 0.1%."""
    return Fraction(ratio).limit_denominator(MOST_COARSER) if ratio <= 1 else 1 / as_ratio(1 / ratio)


@dataclass(frozen=True)
class Resampler:
    """The grid of the resampled image, and how to compute its pixels."""

    source: Vec  # the shape of the image that is read
    ratios: tuple[Fraction, ...]  # the source pixels in one new pixel, along z, y and x

    @property
    def extent(self) -> tuple[Fraction, ...]:
        """The size of the source in new pixels."""
        return tuple(length / ratio for length, ratio in zip(self.source, self.ratios, strict=True))

    @property
    def shape(self) -> Vec:
        """The extent, rounded. So the last pixel along an axis is at least half covered."""
        return vec(max(math.floor(length + Fraction(1, 2)), 1) for length in self.extent)

    def read(
        self, box: Box, read: Callable[[Box], Pixels], channels: int, dtype: np.dtype, into: Destination
    ) -> Pixels:
        """A box of new pixels, from a reader of the source. One is masked if over half of what it covers is."""
        values, valid = into.host_array((*box.shape, channels), dtype), np.ones(box.shape, bool)
        sides, most = list(box.shape), _GPU_VALUES if into.decode_tiles else _VALUES
        while math.prod(sides) * math.prod(self.ratios) * channels > most and max(sides) > 1:
            longest = max(range(3), key=lambda a: (sides[a] > 1) * sides[a] * self.ratios[a])
            sides[longest] = ceil_div(sides[longest], 2)
        windows = Grid(box.shape, vec(sides))
        for window in map(windows.box, range(len(windows))):
            spans = zip(window.shift(box.start).slices, self.ratios, self.source, strict=True)
            taps = [_Taps(span, ratio, length) for span, ratio, length in spans]
            pixels = read(Box(vec(each.start for each in taps), vec(each.stop for each in taps)))
            if (means := _means_on_gpu(pixels, taps, into)) is None:
                means, valid[window.slices] = _means(pixels, taps)
            values[window.slices] = means
        return Pixels(values, None if valid.all() else valid)


class _Taps:
    """The source pixels that each new pixel of a span covers along one axis, and their weights."""

    def __init__(self, span: slice, ratio: Fraction, length: int) -> None:
        new, old = ratio.numerator, ratio.denominator  # the lengths of the two kinds of pixel
        low = np.arange(span.start, span.stop) * new
        high = np.minimum(low + new, length * old)
        self.start = int(low[0]) // old
        self.stop = ceil_div(int(high[-1]), old)
        self.totals = high - low
        self.most, self.old, self.offset = new, old, int(low[0]) % old
        places = low[:, None] // old + np.arange((-(-high // old) - low // old).max())
        self._weights = (np.minimum(high[:, None], (places + 1) * old) - np.maximum(low[:, None], places * old)).clip(0)
        self._places = (np.minimum(places, self.stop - 1) - self.start).astype(np.uint64)

    def sums(self, values: np.ndarray, axis: int, dtype: np.dtype) -> np.ndarray:
        """The weighted sums along `axis` of (z, y, x, channel) values."""
        from pipeline.algorithms.pixel_loops import weighted_sums

        outer, inner = values.shape[:axis], values.shape[axis + 1 :]
        lines = np.ascontiguousarray(values).reshape(math.prod(outer), -1, math.prod(inner))
        out = np.empty((len(lines), len(self.totals), lines.shape[2]), dtype)
        weighted_sums(lines, self._places, self._weights.astype(dtype), out)
        return out.reshape(*outer, -1, *inner)


def _means_on_gpu(pixels: Pixels, taps: list[_Taps], into: Destination) -> np.ndarray | None:
    """The new pixels, if they are for a GPU, none is masked, and their lengths fit its 32 bits."""
    fits = all((each.stop - each.start) * each.old + each.most < 2**31 for each in taps)
    if not (into.resample and fits and pixels.valid is None and pixels.values.dtype in (np.uint8, np.uint16)):
        return None
    along = ((len(each.totals), each.offset, each.most, each.old) for each in taps)
    return into.resample(pixels.values, Resampling(*map(vec, zip(*along, strict=True))))


def _means(pixels: Pixels, taps: list[_Taps]) -> tuple[np.ndarray, np.ndarray | bool]:
    """The new pixels, and which of them are not masked. Integers are rounded half up."""
    stored = pixels.values.dtype
    most = math.prod(each.most for each in taps)
    wide = np.dtype(np.float64)
    if stored.kind != "f" and stored.itemsize <= 4:
        wide = np.min_scalar_type(-(2 ** (8 * stored.itemsize)) * most - 1)

    def sums(values: np.ndarray) -> np.ndarray:
        for axis, each in enumerate(taps):
            if axis or each.most > 1 or len(each.totals) > 1:
                values = each.sums(values, axis, wide)
        return values

    weights: Any = most
    valid: np.ndarray | bool = True
    if pixels.valid is not None or any((each.totals != each.most).any() for each in taps):
        weights = np.expand_dims(math.prod(np.ix_(*(each.totals.astype(wide) for each in taps))), -1)
    values = pixels.values
    if pixels.valid is not None:
        covered = weights
        weights = sums(pixels.valid[..., None].view(np.uint8))
        valid = (2 * weights >= covered)[..., 0]
        weights = np.maximum(weights, 1)
        values = np.where(pixels.valid[..., None], values, 0)
    if wide.kind == "i":
        return (sums(values) + weights // 2) // weights, valid
    means = sums(values.astype(wide)) / weights + 0.0  # a zero weight may leave -0.0, depending on the window
    if stored.kind != "f":
        means = np.floor(means + 0.5).clip(np.iinfo(stored).min, np.nextafter(float(np.iinfo(stored).max), 0))
    return means, valid
