"""The tiles of a TIFF page that a GPU decodes."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC, PREDICTOR

from pipeline.algorithms.tiles import Codec, StoredTiles, Stream, TileDecoder
from pipeline.base.geometry import Box, Grid, Vec, ceil_div
from pipeline.base.idle_threads import parallel_for

_BY_SAMPLES = {1: (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE), 3: (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)}
_LEAST_DEFLATED = 1024  # tiles. A GPU takes as long for one as for thousands, and 16 cores inflate so many by then


@dataclass
class GpuTiles:
    """How a page's tiles are stored. The fields after the first are as in `StoredTiles`."""

    tile: Vec
    codec: Codec
    rgb: bool = False
    differenced: bool = False
    suits_gpu: bool = True  # until a GPU takes none of a window's tiles, which are then fetched twice

    @classmethod
    def of(cls, page: Any) -> "GpuTiles | None":
        """Describe a page's tiles. Returns None for a page that only the host decodes."""
        if not (page.is_tiled and page.imagedepth == page.tiledepth == 1):
            return None
        tile = 1, page.tilelength, page.tilewidth
        if page.compression == COMPRESSION.JPEG and page.jpegheader is None:
            is_taken = page.dtype == np.uint8 and page.photometric in _BY_SAMPLES.get(page.shaped[-1], ())
            return cls(tile, "jpeg", page.photometric == PHOTOMETRIC.RGB and not page.is_jfif) if is_taken else None
        if page.compression not in (COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE) or page.is_subsampled:
            return None
        differenced = page.predictor == PREDICTOR.HORIZONTAL and page.dtype.kind in "iu"
        is_plain = page.fillorder == 1 and page.dtype.kind in "iuf" and page.bitspersample == 8 * page.dtype.itemsize
        is_native = page.dtype.newbyteorder(page.parent.byteorder).isnative
        is_taken = is_plain and is_native and (differenced or page.predictor == PREDICTOR.NONE)
        return cls(tile, "deflate", differenced=differenced) if is_taken else None

    def decode(
        self,
        decode_tiles: TileDecoder,
        window: Box,
        fetch: Callable[[int, int, range], list[Stream]],
        read_on_host: Callable[[Box], None],
        out: np.ndarray,
    ) -> list[Box] | None:
        """Fill `out` with a window whose z starts at 0. Returns the boxes that are left to read, or None for all.

        `fetch` gives the tiles of a z, a row and some columns. `read_on_host` fills a box of the window. The host
        decodes the largest tile again: if its library gives other values than the GPU, the host's are kept.
        """
        spans = zip(window.start, window.stop, self.tile, strict=True)
        planes, rows, columns = (range(start // side, ceil_div(stop, side)) for start, stop, side in spans)
        if self.codec == "deflate" and math.prod(map(len, (planes, rows, columns))) < _LEAST_DEFLATED:
            return None
        lines: dict[tuple[int, int], list[Stream]] = {line: [] for line in itertools.product(planes, rows)}
        parallel_for(lambda line: lines[line].extend(fetch(line[0], line[1], columns)), lines)
        streams = list(itertools.chain.from_iterable(lines.values()))
        (_, height, width) = self.tile
        grid = Grid((len(planes), len(rows) * height, len(columns) * width), self.tile)
        covered = Box.of(grid.shape).shift((0, rows[0] * height, columns[0] * width))
        start = window.within(covered).start
        decoded = decode_tiles(StoredTiles(streams, grid, start, self.codec, self.rgb, self.differenced), out)
        if not decoded.any():
            self.suits_gpu &= not any(stream.data for stream in streams)
            return None
        largest = int(np.argmax(decoded * [len(stream.data) for stream in streams]))
        checked, *left = (grid.box(n).shift(covered.start) & window for n in [largest, *np.flatnonzero(~decoded)])
        found = out[checked.within(window).slices]
        of_gpu = found.tobytes()
        read_on_host(checked)
        return left if found.tobytes() == of_gpu else None
