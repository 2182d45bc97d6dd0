"""The mean-shift filter on the CPU."""

import numpy as np

from pipeline.algorithms.features import MASKED
from pipeline.algorithms.meanshift import CONVERGED, MAX_ITERATIONS, NARROW_SPAN, SUBPIXELS, MeanShift
from pipeline.backends.base import Features
from pipeline.backends.cpu.strip import COLUMNS, COUNT, FEATURES, LANES, MAX_ROWS, ROWS, sum_strip
from pipeline.compiled import inline, jit
from pipeline.geometry import Box

_BATCH = 128  # pixels of a row whose centres move in step: their work overlaps in the CPU, and stays in its cache
_PIXEL, _Z, _Y, _X, _CENTRE = range(5)  # the columns of a moving centre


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
    out = np.zeros((channels, *box.shape), np.int32)
    weights, bound = meanshift.ellipsoid
    window = meanshift.radii, meanshift.half_lengths(2), weights, 4 * bound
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
    half: np.ndarray,
    weights: tuple,
    drift: int,
    channels: tuple,
    out: np.ndarray,
) -> None:
    _, _, height, width = image.shape
    moving = np.empty((_BATCH, _CENTRE + len(channels)), np.int32)
    sums = np.empty(len(channels), np.int64)
    for z in range(out.shape[1]):
        for left in range(0, out.shape[3], _BATCH):
            for y in range(out.shape[2]):
                active = 0
                for x in range(left, min(left + _BATCH, out.shape[3])):
                    if image[0, start[0] + z, start[1] + y, start[2] + x] == hole:
                        out[0, z, y, x] = MASKED
                        continue
                    moving[active, _PIXEL] = x
                    moving[active, _Z] = moving[active, _Y] = moving[active, _X] = 0
                    for c in range(len(channels)):
                        moving[active, _CENTRE + c] = image[c, start[0] + z, start[1] + y, start[2] + x]
                        out[c, z, y, x] = moving[active, _CENTRE + c] + bias
                    active += 1
                row_at = ((start[0] + z) * height + start[1] + y) * width + start[2]

                for _ in range(MAX_ITERATIONS):
                    kept = np.uint64(0)
                    for i in range(np.uint64(active)):
                        x, cz, cy, cx = moving[i, _PIXEL], moving[i, _Z], moving[i, _Y], moving[i, _X]
                        centre = moving.ctypes.data + np.uintp(4) * (i * np.uintp(moving.shape[1]) + np.uintp(_CENTRE))
                        count = sum_z = sum_y = sum_x = 0
                        for c in range(len(channels)):
                            sums[c] = 0
                        y_stop, x_stop = (cy + radii[1] + 15) >> 4, (cx + radii[2] + 15) >> 4
                        for wz in range(((cz - radii[0]) >> 4) + 1, (cz + radii[0] + 15) >> 4):
                            half_at = abs(SUBPIXELS * wz - cz) * half.shape[1]
                            wy = ((cy - radii[1]) >> 4) + 1
                            while wy < y_stop:
                                wx = ((cx - radii[2]) >> 4) + 1
                                while wx < x_stop:
                                    at = row_at + (wz * height + wy) * width + x + wx
                                    rows, dx, dy = min(MAX_ROWS, y_stop - wy), SUBPIXELS * wx - cx, SUBPIXELS * wy - cy
                                    strip = sum_strip(image, at, rows, dx, dy, half, half_at, centre, channels)
                                    count += strip[COUNT]
                                    sum_z += wz * strip[COUNT]
                                    sum_y += wy * strip[COUNT] + strip[ROWS]
                                    sum_x += wx * strip[COUNT] + strip[COLUMNS]
                                    for c in range(len(channels)):
                                        sums[c] += strip[FEATURES + c]
                                    wx += LANES
                                wy += MAX_ROWS
                        if count == 0:
                            continue
                        inverse = 1.0 / count
                        nz = _mean(SUBPIXELS * sum_z, count, inverse)
                        ny = _mean(SUBPIXELS * sum_y, count, inverse)
                        nx = _mean(SUBPIXELS * sum_x, count, inverse)
                        if _drifted(nz, ny, nx, radii, weights, drift):
                            continue
                        change = (nz - cz) ** 2 + (ny - cy) ** 2 + (nx - cx) ** 2
                        moving[kept, _PIXEL], moving[kept, _Z], moving[kept, _Y], moving[kept, _X] = x, nz, ny, nx
                        for c in range(len(channels)):
                            shift = _mean(sums[c], count, inverse)
                            change += shift * shift
                            feature = moving[i, _CENTRE + c] + shift
                            moving[kept, _CENTRE + c] = feature
                            out[c, z, y, np.uint64(x)] = feature + bias
                        kept += np.uint64(change > CONVERGED)
                    active = np.int64(kept).item()
                    if active == 0:
                        break
