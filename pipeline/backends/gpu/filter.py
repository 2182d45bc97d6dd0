"""The mean-shift filter on a GPU, and the choice of a tile for `filter_tiled.cu` that fits in shared memory."""

import itertools
import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from pipeline.algorithms.backend import Features
from pipeline.algorithms.meanshift import CONVERGED, MAX_ITERATIONS, RANGE_STEPS, SUBPIXEL_BITS, SUBPIXELS, MeanShift
from pipeline.backends.gpu.runtime import Buffer, Runtime
from pipeline.base.geometry import Box, Grid, Vec, ceil_div, vec

_CONSTANTS = {
    "RANGE_STEPS": RANGE_STEPS,
    "SUBPIXEL_BITS": SUBPIXEL_BITS,
    "MAX_ITERATIONS": MAX_ITERATIONS,
    "CONVERGED": CONVERGED,
}

NARROW_SPAN = 65_000  # features no further apart than this fit 16 bits, with room for a mark for masked pixels
HALVES_SPAN = 4096  # features no further apart than this are exact as 16-bit floats, around their middle
_MAX_SUMMED = 0xFFFF // (2 * RANGE_STEPS - 1)  # pixels whose shifted differences fit a 16-bit sum
_MAX_RADIUS = 504  # in 1/16 pixel: a line's mask fits 63 bits
_SHORT_RADIUS = 248  # up to this it fits 31, and the line's half length a byte
_MAX_CHANNELS = 32  # past this the centre, its sums and the pixel no longer fit registers
_MIN_TILE = 256  # pixels; a smaller tile spends its time on the halo
_LARGE_TILE = 3072  # pixels
_DRIFTS = (2, 1, 0.5)  # in radii, for which a halo is tried; no centre drifts further than the first
_RESERVED = 1024  # bytes of shared memory that a driver keeps for each group
_SMALL_SHARE = 48 * 1024  # bytes; a processor holds several groups of this size, so small tiles keep it busy
_THREADS = 768  # on a processor; fewer do not hide the latency of shared memory
_PIXELS_PER_THREAD = 6  # with fewer, lanes idle while a tile's last centres converge


def filter_features(runtime: Runtime, features: Features, box: Box, meanshift: MeanShift) -> Buffer:
    """Filter a box of the window, with the tiled kernel where its limits allow, else with the general one."""
    channels, *window = features.values.shape
    weights, bound = meanshift.ellipsoid
    defines = {"CHANNELS": channels, "AXES": meanshift.axes, "BOUND": bound, **_CONSTANTS}
    for axis, radius, weight in zip("ZYX", meanshift.radii, weights, strict=True):
        defines |= {f"RADIUS_{axis}": radius, f"WEIGHT_{axis}": weight}
    filtered = runtime.empty((channels, *box.shape), np.int32)
    boxes = {"window": tuple(window), "start": box.start, "shape": box.shape}
    limits = runtime.capabilities
    tiling = None
    if (span := features.highest - features.lowest) <= NARROW_SPAN:
        halves = limits.halves and span <= HALVES_SPAN
        tiling = choose_tiling(meanshift, channels, limits.shared_bytes, limits.group_threads, halves)
    spills = tiling is not None and tiling.spills
    spilled = runtime.zeros(1 + box.size, np.int32) if spills else runtime.empty(0, np.int32)
    common = {"features": features.values, "filtered": filtered, "spilled": spilled, **boxes}
    defines["SPILLS"] = int(spills)
    if tiling is not None:
        sizes = {"threads": tiling.threads, "shared_bytes": tiling.shared_bytes}
        if tiling.pack_width == 2:
            headers = ["halves.cuh", "window_halves.cuh"]
            bias = features.first_lowest - RANGE_STEPS
            is_apart = channels > 1 and max(features.highest - bias, bias - features.lowest) <= HALVES_SPAN // 2
            bias = bias if is_apart else features.lowest + span // 2
            defines |= {"APART": int(is_apart), "RESIDENT_GROUPS": _THREADS // tiling.threads}
        else:
            headers = ["window_integers.cuh"]
            bias = features.lowest - RANGE_STEPS
        files = "centre.cuh", "tile.cuh", *headers, "filter_tiled.cu"
        program = runtime.program(*files, **sizes, **defines, **tiling.defines)
        half_lengths = runtime.upload(meanshift.half_lengths(3 - meanshift.axes))
        items = len(Grid(box.shape, tiling.tile)) * tiling.threads
        own = {"bias": bias, "handovers": runtime.empty((items, 7 + channels), np.int32)}
        runtime.launch(program, "filter_tiled", items, **common, half_lengths=half_lengths, **own)
    if tiling is None or spills:
        program = runtime.program("centre.cuh", "filter_general.cu", threads=128, **defines)
        half_lengths = runtime.upload(meanshift.half_lengths(2))
        runtime.launch(program, "filter_general", box.size, **common, half_lengths=half_lengths)
    return filtered


@dataclass(frozen=True)
class Tiling:
    """The sizes that the tiled filter is compiled for. See `tile.cuh`."""

    tile: Vec  # the pixels that one group filters
    halo: Vec  # the pixels held before the tile
    held: Vec  # the pixels held in all
    window: Vec  # the pixels read for a centre
    summed_lines: int  # whose pixels fit the 16-bit sums
    axes: int
    threads: int
    shared_bytes: int
    spills: bool  # whether a centre can drift out of the halo
    pack_width: int  # 2 where features are 16-bit floats, else 1

    @property
    def defines(self) -> dict[str, int]:
        """The sizes as the kernel's constants."""
        line, rows, columns = self.window if self.axes == 3 else (self.window[1], 1, self.window[2])
        defines = {"LINE": line, "ROWS": rows, "COLUMNS": columns // self.pack_width, "CELL_X": self.pack_width}
        defines |= {"ROW_STEP": pow(self.held[2] // columns, -1, rows), "SUMMED_LINES": self.summed_lines}
        for name, values in (("TILE", self.tile), ("HALO", self.halo), ("HELD", self.held)):
            defines |= {f"{name}_{axis}": value for axis, value in zip("ZYX", values, strict=True)}
        return defines


@lru_cache(maxsize=64)
def fullest_window(meanshift: MeanShift) -> int:
    """The most pixels that a window holds, over every position of its centre."""
    half = meanshift.half_lengths(2).astype(np.int32)
    phases = np.arange(SUBPIXELS)
    offsets = (
        np.minimum(
            np.abs(SUBPIXELS * np.arange(-(radius // SUBPIXELS), radius // SUBPIXELS + 2) - phases[:, None]), radius
        )
        for radius in meanshift.radii[:2]
    )
    planes, rows = offsets
    reach = half[planes[:, None, :, None], rows[None, :, None, :]]
    pixels = (np.maximum(((x + reach) >> 4) - ((x - reach + 15) >> 4) + 1, 0).sum(axis=(2, 3)) for x in phases)
    return max(int(count.max()) for count in pixels)


@lru_cache(maxsize=64)
def choose_tiling(
    meanshift: MeanShift, channels: int, shared_bytes: int, group_threads: int, halves: bool = False
) -> Tiling | None:
    """The best tiling for a device, or None if the settings are past the tiled kernel's limits or no tile fits.

    `halves` says whether the device and the features allow 16-bit floats.
    """
    if channels > _MAX_CHANNELS or max(meanshift.radii) > _MAX_RADIUS:
        return None
    # A window that starts inside a pair of pixels is a pixel wider. That must fit the padding which it has anyway.
    pack_width = 2 if halves and channels <= 3 and meanshift.spans[2].bit_count() > 1 else 1
    tilings = (_tiling(meanshift, channels, shared_bytes, group_threads, drift, pack_width) for drift in _DRIFTS)
    if (complete := next(tilings)) and 2 * math.prod(complete.tile) >= _LARGE_TILE:
        return complete
    if shared_bytes <= _SMALL_SHARE:  # many centres leave the shortest halo, which costs more than a small tile there
        return next(tilings) or complete or next(tilings)
    return next(filter(None, tilings), complete)


def _tiling(
    meanshift: MeanShift, channels: int, shared_bytes: int, group_threads: int, drift: float, pack_width: int
) -> Tiling | None:
    """The largest tile whose halo lets each centre drift by so many radii."""
    radii = meanshift.radii
    axes = meanshift.axes
    spills = drift < _DRIFTS[0]
    # Lanes cycle through the lines of a window, so the axes across the lines are padded to a power of two.
    window = vec(
        span if axis <= 3 - axes else 1 << (span - 1).bit_length() for axis, span in enumerate(meanshift.spans)
    )
    halo = vec(ceil_div(int((drift + 1) * radius), SUBPIXELS) - 1 for radius in radii)
    margin = vec(
        h + int((drift - 1) * r // SUBPIXELS) + w if a >= 3 - axes else 0
        for a, (h, r, w) in enumerate(zip(halo, radii, window, strict=True))
    )
    pixel_bytes = 2 * channels if channels <= 2 else 8 * ceil_div(channels, 4)
    reaches = (radii[1] + 1) * (radii[2] + 1) if axes == 3 else SUBPIXELS * (window[2] + 1) + 1
    table_bytes = reaches * (1 if radii[3 - axes] <= _SHORT_RADIUS else 2)

    # Two groups on a processor hide each other's start and end, but only a large tile keeps its lanes busy.
    budgets = [min(shared_bytes, 228 * 1024) // groups - _RESERVED - table_bytes for groups in (2, 1)]
    shared, alone = (_largest_tile(budget // pixel_bytes, margin, window, axes) for budget in budgets)
    tile, groups = (shared, 2) if math.prod(shared) >= _LARGE_TILE else (alone, 1)
    if math.prod(tile) < (_LARGE_TILE if spills else _MIN_TILE):
        return None
    held = vec(t + m for t, m in zip(tile, margin, strict=True))
    threads = min(max(math.prod(tile) // _PIXELS_PER_THREAD // 128, 1) * 128, _THREADS // groups, group_threads)
    line = window[3 - axes]
    at_once = pack_width == 2 or fullest_window(meanshift) <= _MAX_SUMMED  # floats are summed in another way
    summed = math.prod(window) // line if at_once else _MAX_SUMMED // line
    return Tiling(tile, halo, held, window, summed, axes, threads, math.prod(held) * pixel_bytes, spills, pack_width)


def _largest_tile(pixels: int, margin: Vec, window: Vec, axes: int) -> Vec:
    """The largest tile that fits in so many pixels with its margin.

    A row's length is a multiple of the window's width, and in 3-D an odd multiple, which avoids bank conflicts.
    """
    best: Vec = (0, 0, 0)
    for multiple, depth in itertools.product(range(1, 256, axes - 1), range(1, 33 if axes == 3 else 2)):
        width = multiple * window[2] - margin[2]
        height = min(pixels // (multiple * window[2] * (depth + margin[0])) - margin[1], 96 if axes == 2 else 32)
        if 0 < width <= 96 and height > 0 and depth * height * width > math.prod(best):
            best = (depth, height, width)
    return best
