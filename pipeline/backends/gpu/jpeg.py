"""Decode JPEG tiles on a GPU. On the host that takes more time than all else in a run."""

import math
from contextlib import suppress

import numpy as np

from pipeline.algorithms.jpeg import Scans, find_scans
from pipeline.algorithms.tiles import StoredTiles
from pipeline.backends.gpu.runtime import Runtime
from pipeline.base.device import DeviceMemoryError
from pipeline.base.geometry import ceil_div

_MOST_TILE = 2**22  # pixels, since one group of threads takes a tile


def decode_jpeg(runtime: Runtime, tiles: StoredTiles, out: np.ndarray) -> np.ndarray:
    """Fill a (z, y, x, component) window from its tiles. Returns for each tile whether it was decoded."""
    if math.prod(tiles.grid.box_shape) <= _MOST_TILE and (scans := find_scans(tiles, out.shape[-1])):
        with suppress(DeviceMemoryError), runtime.stream():
            return _decode(runtime, tiles, scans, out)
    return np.zeros(len(tiles.streams), bool)


def _decode(runtime: Runtime, tiles: StoredTiles, scans: Scans, out: np.ndarray) -> np.ndarray:
    components, across, down, ycbcr = scans.coding
    program = runtime.program(
        "jpeg_scans.cu", "jpeg_pixels.cu", COMPONENTS=components, ACROSS=across, DOWN=down, YCBCR=int(ycbcr)
    )
    count = len(tiles.streams)
    units = math.prod(tiles.grid.box_shape) // (64 * across * down)
    tile_blocks = units * (across * down + components - 1)
    blocks = count * tile_blocks
    refused = runtime.zeros(count, bool)
    both = {
        "stored": runtime.upload(scans.stored),
        "scans": runtime.upload(scans.places),
        "coefficients": runtime.zeros((blocks, 64), np.int16),
        "refused": refused,
    }
    plain = runtime.empty(ceil_div(len(scans.stored), 4), np.uint32)
    samples, pixels = runtime.empty((blocks, 64), np.uint8), runtime.empty(out.shape, np.uint8)
    runtime.launch(program, "decode_scans", count * program.threads, **both, units=units, plain=plain)
    runtime.launch(program, "transform_blocks", blocks, **both, blocks=blocks, tile_blocks=tile_blocks, samples=samples)
    window = {"tile": tiles.grid.box_shape, "tiles": tiles.grid.counts, "start": tiles.start, "shape": out.shape[:3]}
    runtime.launch(program, "paint_tiles", math.prod(out.shape[:3]), samples=samples, **window, pixels=pixels)
    return ~runtime.download_all([pixels, refused], into=[out])[1]
