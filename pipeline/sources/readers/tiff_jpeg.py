"""Have a GPU decode the JPEG tiles of a TIFF's window."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from tifffile import PHOTOMETRIC

from pipeline.algorithms.jpeg import DecodingAllocator, JpegTiles, Stream
from pipeline.base.geometry import Box, Grid, Vec, ceil_div
from pipeline.base.idle_threads import parallel_for

_BY_SAMPLES = {1: (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE), 3: (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)}


@dataclass
class JpegLayout:
    """The tiles of a page with JPEG compression."""

    tile: Vec
    rgb: bool  # as in `JpegTiles`
    suits_gpu: bool = True  # until a GPU takes none of a window's tiles, which are then fetched twice

    @classmethod
    def of(cls, page: Any) -> "JpegLayout | None":
        """None for a page that only the host decodes."""
        is_flat = page.is_tiled and page.imagedepth == page.tiledepth == 1
        if not (is_flat and page.dtype == np.uint8 and page.photometric in _BY_SAMPLES.get(page.shaped[-1], ())):
            return None
        return cls((1, page.tilelength, page.tilewidth), page.photometric == PHOTOMETRIC.RGB and not page.is_jfif)

    def decode(
        self,
        gpu: DecodingAllocator,
        window: Box,
        fetch: Callable[[int, int, range], list[Stream]],
        read_on_host: Callable[[Box], None],
        out: np.ndarray,
    ) -> list[Box] | None:
        """Fill `out` with a window whose z starts at 0. Returns the boxes that are left to read, or None for all.

        `fetch` gives the tiles of a z, a row and some columns. `read_on_host` fills a box of the window. The host
        decodes the largest tile again: if another JPEG library gives other values than the GPU, the host's are kept.
        """
        spans = zip(window.start, window.stop, self.tile, strict=True)
        planes, rows, columns = (range(start // side, ceil_div(stop, side)) for start, stop, side in spans)
        lines: dict[tuple[int, int], list[Stream]] = {line: [] for line in itertools.product(planes, rows)}
        parallel_for(lambda line: lines[line].extend(fetch(line[0], line[1], columns)), lines)
        streams, (_, height, width) = list(itertools.chain.from_iterable(lines.values())), self.tile
        grid = Grid((len(planes), len(rows) * height, len(columns) * width), self.tile)
        covered = Box.of(grid.shape).shift((0, rows[0] * height, columns[0] * width))
        decoded = gpu.decode(JpegTiles(streams, grid, window.within(covered).start, self.rgb), out)
        if not decoded.any():
            self.suits_gpu &= not any(stream.data for stream in streams)
            return None
        largest = int(np.argmax(decoded * [len(stream.data) for stream in streams]))
        checked, *left = (grid.box(n).shift(covered.start) & window for n in [largest, *np.flatnonzero(~decoded)])
        found = out[checked.within(window).slices]
        of_gpu = found.tobytes()
        read_on_host(checked)
        return left if found.tobytes() == of_gpu else None
