"""The mean-shift filter on the CPU."""

import itertools

import numpy as np

from pipeline.algorithms.features import MASKED
from pipeline.algorithms.meanshift import CONVERGED, MAX_ITERATIONS, NARROW_SPAN, SUBPIXELS, MeanShift
from pipeline.backends.base import Features
from pipeline.backends.cpu.strip import COLUMNS, COUNT, FEATURES, LANES, MAX_ROWS, ROWS, sum_strip
from pipeline.compiled import inline, jit
from pipeline.geometry import Box

_BATCH = 128  # pixels of a row whose centres move in step: their work overlaps in the CPU, and stays in its cache
_Z, _Y, _X, _CENTRE = range(4)  # the columns of a centre: its offset from its pixel, then its features


def filter_features(features: Features, box: Box, meanshift: MeanShift) -> np.ndarray:
    channels, *shape = features.values.shape
    # A border of masked pixels stands in for bounds checks. A centre never leaves the window.
    border = tuple(radius // SUBPIXELS + (radius > 1) for radius in meanshift.radii)
    padded = [length + 2 * margin for length, margin in zip(shape, border, strict=True)]
    padded[2] += LANES
    narrow = features.highest - features.lowest <= NARROW_SPAN
    image = np.zeros((channels, *padded), np.int16 if narrow else np.int32)
    bias = (features.lowest + features.highest) // 2
    hole = -(2 ** (8 * image.itemsize - 1))
    image[0] = hole
    _pad(features.values, bias, border, image)
    out = np.empty((channels, *box.shape), np.int32)
    weights, bound = meanshift.ellipsoid
    # Where a window's strips start, from its corner. As a list they cost far less than three nested loops would.
    starts = (range(0, span, step) for span, step in zip(meanshift.spans, (1, MAX_ROWS, LANES), strict=True))
    window = meanshift.radii, np.array(list(itertools.product(*starts))), meanshift.half_lengths(2), weights, 4 * bound
    _filter(image, hole, bias, box.shift(border).start, *window, (0,) * channels, out)
    return out


@jit
def _pad(features: np.ndarray, bias: int, border: tuple, image: np.ndarray) -> None:
    channels, depth, height, width = features.shape
    for c in range(channels):
        for z in range(depth):
            for y in range(height):
                row = image[c, border[0] + z, border[1] + y, border[2] :]
                for x in range(width):
                    if features[0, z, y, x] != MASKED:
                        row[x] = features[c, z, y, x] - bias


@inline
def _mean(total: int, count: int, inverse: float) -> int:
    """total / count, rounded half up. The extra quarter keeps the product clear of integers, so the floor is exact."""
    return int(np.floor((total + 0.5 * count + 0.25) * inverse))


@inline
def _drifted(z: int, y: int, x: int, radii: tuple, weights: tuple, bound: int) -> bool:
    if abs(z) > 2 * radii[0] or abs(y) > 2 * radii[1] or abs(x) > 2 * radii[2]:
        return True
    return weights[2] * x * x > bound - weights[0] * z * z - weights[1] * y * y


@jit
def _filter(
    image: np.ndarray,
    hole: int,
    bias: int,
    start: tuple,
    radii: tuple,
    strips: np.ndarray,
    half: np.ndarray,
    weights: tuple,
    drift: int,
    channels: tuple,
    out: np.ndarray,
) -> None:
    """Each step is a loop of its own over a batch, in which no pass waits for the one before it."""
    _, _, height, width = image.shape
    centres = np.empty((_BATCH, _CENTRE + len(channels)), np.int32)
    sums = np.empty((_BATCH, 1 + _CENTRE + len(channels)), np.int64)
    moving, again = np.empty(_BATCH, np.uint32), np.empty(_BATCH, np.uint8)
    for z in range(out.shape[1]):
        for left in range(0, out.shape[3], _BATCH):
            for y in range(out.shape[2]):
                pixels = image[:, start[0] + z, start[1] + y, start[2] + left :]
                first = ((start[0] + z) * height + start[1] + y) * width + start[2] + left
                size, count = min(_BATCH, out.shape[3] - left), 0
                for x in range(size):
                    centres[x, _Z] = centres[x, _Y] = centres[x, _X] = 0
                    for c in range(len(channels)):
                        centres[x, _CENTRE + c] = pixels[c, x]
                    moving[count] = x
                    count += pixels[0, x] != hole
                for _ in range(MAX_ITERATIONS):
                    _sum_windows(image, first, radii, strips, half, channels, centres, moving, count, sums)
                    _step(radii, weights, drift, channels, centres, moving, count, sums, again)
                    kept = 0
                    for i in range(count):
                        moving[kept] = moving[i]
                        kept += again[i]
                    count = kept
                    if count == 0:
                        break
                for x in range(size):
                    for c in range(len(channels)):
                        masked = MASKED if c == 0 else 0
                        out[c, z, y, left + x] = centres[x, _CENTRE + c] + bias if pixels[0, x] != hole else masked


@inline
def _sum_windows(
    image: np.ndarray,
    first: int,
    radii: tuple,
    strips: np.ndarray,
    half: np.ndarray,
    channels: tuple,
    centres: np.ndarray,
    moving: np.ndarray,
    count: int,
    sums: np.ndarray,
) -> None:
    """A row of `sums` has the columns of a centre, and then the number of pixels."""
    _, _, height, width = image.shape
    for i in range(count):
        x = moving[i]
        cz, cy, cx = centres[x, _Z], centres[x, _Y], centres[x, _X]
        centre = centres.ctypes.data + np.uintp(4 * (x * (_CENTRE + len(channels)) + _CENTRE))
        for column in range(1 + _CENTRE + len(channels)):
            sums[i, column] = 0
        z_stop, y_stop = (cz + radii[0] + 15) >> 4, (cy + radii[1] + 15) >> 4
        for s in range(len(strips)):
            wz = ((cz - radii[0]) >> 4) + 1 + strips[s, 0]
            wy = ((cy - radii[1]) >> 4) + 1 + strips[s, 1]
            wx = ((cx - radii[2]) >> 4) + 1 + strips[s, 2]
            if wz >= z_stop:
                break
            at, rows = first + (wz * height + wy) * width + x + wx, min(MAX_ROWS, y_stop - wy)
            dx, dy, half_at = SUBPIXELS * wx - cx, SUBPIXELS * wy - cy, abs(SUBPIXELS * wz - cz) * half.shape[1]
            strip = sum_strip(image, at, rows, dx, dy, half, half_at, centre, channels)
            sums[i, _Z] += wz * strip[COUNT]
            sums[i, _Y] += wy * strip[COUNT] + strip[ROWS]
            sums[i, _X] += wx * strip[COUNT] + strip[COLUMNS]
            for c in range(len(channels)):
                sums[i, _CENTRE + c] += strip[FEATURES + c]
            sums[i, _CENTRE + len(channels)] += strip[COUNT]


@inline
def _step(
    radii: tuple,
    weights: tuple,
    drift: int,
    channels: tuple,
    centres: np.ndarray,
    moving: np.ndarray,
    count: int,
    sums: np.ndarray,
    again: np.ndarray,
) -> None:
    """Move each centre to the mean of its window, and say whether it goes on."""
    for i in range(count):
        x, pixels = moving[i], sums[i, _CENTRE + len(channels)]
        inverse = 1.0 / max(pixels, 1)
        nz = _mean(SUBPIXELS * sums[i, _Z], pixels, inverse)
        ny = _mean(SUBPIXELS * sums[i, _Y], pixels, inverse)
        nx = _mean(SUBPIXELS * sums[i, _X], pixels, inverse)
        change = 0
        if pixels and not _drifted(nz, ny, nx, radii, weights, drift):
            change = (nz - centres[x, _Z]) ** 2 + (ny - centres[x, _Y]) ** 2 + (nx - centres[x, _X]) ** 2
            centres[x, _Z], centres[x, _Y], centres[x, _X] = nz, ny, nx
            for c in range(len(channels)):
                shift = _mean(sums[i, _CENTRE + c], pixels, inverse)
                change += shift * shift
                centres[x, _CENTRE + c] += shift
        again[i] = change > CONVERGED
