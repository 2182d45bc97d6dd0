"""What a GPU does between a file and its pixels, besides JPEG: it inflates tiles, interleaves planes and resamples."""

import math
from contextlib import suppress

import numpy as np

from pipeline.algorithms.tiles import Resampling, StoredTiles
from pipeline.backends.gpu.runtime import Buffer, Program, Runtime
from pipeline.base.device import DeviceMemoryError

_INFLATING_THREADS = 32
_MOST_TILE = 2**22  # bytes, since one thread decodes a tile
_MOST_VALUES = 2**30  # that a kernel can count


def inflate_tiles(runtime: Runtime, tiles: StoredTiles, out: np.ndarray) -> np.ndarray:
    """Fill a (z, y, x, sample) window from its deflated tiles. Returns for each tile whether it was decoded."""
    size = math.prod(tiles.grid.box_shape) * out.shape[3] * out.itemsize
    ends = np.cumsum([0, *(len(stream.data) for stream in tiles.streams)])
    if size <= _MOST_TILE and out.size <= _MOST_VALUES and np.diff(ends).max() <= 2 * _MOST_TILE:
        stored = runtime.host_array((int(ends[-1]),), np.dtype(np.uint8))
        np.concatenate([np.frombuffer(stream.data, np.uint8) for stream in tiles.streams], out=stored)
        with suppress(DeviceMemoryError), runtime.stream():
            return _inflate(runtime, tiles, runtime.upload(stored), runtime.upload(ends), size, out)
    return np.zeros(len(tiles.streams), bool)


def _inflate(
    runtime: Runtime, tiles: StoredTiles, stored: Buffer, ends: Buffer, size: int, out: np.ndarray
) -> np.ndarray:
    program, grid, count = _program(runtime, "inflate.cu", out.dtype), tiles.grid, len(tiles.streams)
    plain, decoded = runtime.empty((count, size), np.uint8), runtime.empty(count, bool)
    narrow = _program(runtime, "inflate.cu", out.dtype, _INFLATING_THREADS)
    arrays = {"stored": stored, "ends": ends, "tiles": plain, "decoded": decoded}
    runtime.launch(narrow, "inflate_tiles", count * narrow.threads, **arrays, size=size)
    (_, height, width), samples = grid.box_shape, out.shape[3]
    if tiles.differenced:
        lines = count * height * samples
        runtime.launch(program, "add_differences", lines, tiles=plain, count=lines, width=width, samples=samples)
    pixels = runtime.empty(out.shape, out.dtype)
    window = {"tile": grid.box_shape, "counts": grid.counts, "start": tiles.start, "shape": out.shape[:3]}
    runtime.launch(
        program, "join_inflated", math.prod(out.shape[:3]), tiles=plain, **window, samples=samples, pixels=pixels
    )
    return runtime.download_all([pixels, decoded], into=[out])[1]


def to_device(runtime: Runtime, array: np.ndarray) -> Buffer:
    """Upload an array. The device interleaves (z, y, x, channel) values that the host holds as planes."""
    if array.ndim != 4 or array.flags.c_contiguous or not (planes := np.moveaxis(array, 3, 0)).flags.c_contiguous:
        return runtime.upload(array)
    pixels, program = runtime.empty(array.shape, array.dtype), _program(runtime, "pixels.cu", array.dtype)
    sizes = {"count": planes[0].size, "channels": len(planes)}
    runtime.launch(program, "interleave", array.size, planes=runtime.upload(planes), **sizes, pixels=pixels)
    return pixels


def resample(runtime: Runtime, source: np.ndarray, rule: Resampling) -> np.ndarray | None:
    """Resample (z, y, x, channel) values of 8 or 16 bits with no sign. Returns None if the device lacks the memory."""
    with suppress(DeviceMemoryError), runtime.stream():
        means = runtime.empty((*rule.shape, source.shape[3]), source.dtype)
        window = {"source": to_device(runtime, source), "window": source.shape[:3], "channels": source.shape[3]}
        program = _program(runtime, "pixels.cu", source.dtype)
        runtime.launch(program, "resample", math.prod(means.shape), **window, **rule._asdict(), means=means)
        return runtime.download(means)
    return None


def _program(runtime: Runtime, file: str, dtype: np.dtype, threads: int = 256) -> Program:
    return runtime.program(file, threads=threads, PIXEL=f"u{8 * dtype.itemsize}")
