"""Read windows of a TIFF series. It holds no open file and no lock, and tifffile's codecs free the GIL."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from tifffile import COMPRESSION

from pipeline.algorithms.tiles import Stream, TileDecoder
from pipeline.base.errors import UserError
from pipeline.base.geometry import Box, Grid, ceil_div, vec
from pipeline.base.idle_threads import parallel_for
from pipeline.sources.paths import is_remote, open_binary
from pipeline.sources.raster import Destination, overlaps
from pipeline.sources.readers.errors import errors_named, logged_damage
from pipeline.sources.readers.jpeg_markers import check_interval, check_markers
from pipeline.sources.readers.tiff_gpu import GpuTiles
from pipeline.store.urls import in_bucket, url_of

JPEG_2000 = [compression for compression in COMPRESSION if "2000" in compression.name]

_JPEG = 7
_BYTES_PER_HELPER = 2**16  # of a decoded tile; with more threads, they would mostly hand each other the GIL
_BAND_VALUES = 2**21  # the fewest that are worth another thread
_FETCHED_BYTES = 2**24  # of uncompressed rows in one request

_Part = tuple[int, tuple[slice, ...]]  # a page's place among those that are read, and a window of it


@dataclass(frozen=True)
class _Page:
    path: str
    size: int  # of the file
    offsets: Sequence[int]
    counts: Sequence[int]
    tables: bytes | None = None
    plain: bool = False  # the pixels lie in the file as they do in memory


class TiffReader:
    """A reader of windows of one TIFF series.

    The series' leading axes run over pages. A page has tifffile's five axes: plane, depth, row, column, sample.
    A tile or strip with no bytes holds `fill`, or if that is None, no data.
    """

    def __init__(self, series: Any, path: str, fill: float | None = None) -> None:
        key = series.keyframe
        url = path if is_remote(path) else None
        self._fill = fill
        self._shape, self._page_shape = tuple(series.shape), tuple(key.shaped)
        self._stored_dtype = series.dtype.newbyteorder(key.parent.byteorder)
        self._dtype = series.dtype
        self._leading = next(a for a in range(len(self._shape), -1, -1) if math.prod(self._shape[a:]) == key.size)
        inner = [a for a in range(self._leading, len(self._shape)) if self._shape[a] > 1]
        self._page_axes = dict(zip((a for a in range(5) if self._page_shape[a] > 1), inner, strict=True))
        self._decode, self._header = key.decode, key.jpegheader
        self._check = (check_interval if key.jpegheader else check_markers) if key.compression == _JPEG else None
        self._for_gpu = GpuTiles.of(key)
        self.kind = "tile" if key.is_tiled else "strip"
        piece = (key.tiledepth, key.tilelength, key.tilewidth) if key.is_tiled else (key.rowsperstrip, key.imagewidth)
        self._pieces = Grid(vec(self._page_shape[1:4]), vec(piece))

        if series.dataoffset is not None:  # ImageJ lists only the first page of a large stack
            starts = range(series.dataoffset, series.dataoffset + series.nbytes, key.nbytes)
            file = key.parent.filehandle
            self._pages = [_Page(url or file.path, file.size, [start], [key.nbytes], plain=True) for start in starts]
        else:
            self._pages = [_page_of(page, key, url) for page in series.pages]
        self.files = tuple(dict.fromkeys(page.path for page in self._pages))
        self.empty = sum(operator.countOf(page.counts, 0) for page in self._pages if not all(page.counts))
        for page in self._pages:
            _check_complete(page, self._page_shape[0] * len(self._pieces), self.kind)
        is_brief = not (self._pages[0].plain or url or key.compression in JPEG_2000)
        piece_bytes = math.prod(piece) * self._page_shape[4] * self._dtype.itemsize
        self._most_helpers = ceil_div(piece_bytes, _BYTES_PER_HELPER) if is_brief else None
        tile = (1, *((1, 1, 1) if self._pages[0].plain else self._pieces.box_shape), self._page_shape[4])
        by_axis = {axis: tile[a] for a, axis in self._page_axes.items()}
        self.tile = tuple(by_axis.get(axis, 1) for axis in range(len(self._shape)))

    def first_bytes(self, count: int) -> bytes:
        """The start of the first tile or strip that is not empty, still compressed."""
        page = self._pages[0]
        with open_binary(page.path, page.size) as file:
            file.seek(next((at for at, length in zip(page.offsets, page.counts, strict=True) if length), 0))
            return file.read(count)

    def read(self, selection: tuple[slice, ...], into: Destination) -> tuple[np.ndarray, np.ndarray | None]:
        """Read a window, as `Raster.read` does."""
        out = into.host_array(tuple(part.stop - part.start for part in selection), self._dtype)
        inner = tuple(selection[self._page_axes[a]] if a in self._page_axes else slice(0, 1) for a in range(5))
        by_page = out.reshape(-1, *(part.stop - part.start for part in inner))
        numbers = np.arange(len(self._pages)).reshape(self._shape[: self._leading])[selection[: self._leading]]
        pages = [self._pages[number] for number in np.ravel(numbers)]
        gaps = list[tuple[Any, ...]]()

        def read_part(part: _Part) -> None:
            place, window = part
            within = (slice(a.start - b.start, a.stop - b.start) for a, b in zip(window, inner, strict=True))
            target: tuple[Any, ...] = place, *within
            gaps.extend((target, gap) for gap in self._read_page(pages[place], window, by_page[target]))

        self._prefetch(pages, inner)
        parts = None
        if into.decode_tiles:
            parts = self._decode_on_gpu(into.decode_tiles, pages, inner, read_part, out=by_page)
        everything = itertools.product(range(len(pages)), self._bands(inner))
        parallel_for(read_part, everything if parts is None else parts, self._most_helpers)
        present = np.ones(by_page.shape, bool) if gaps and self._fill is None else None
        for target, gap in gaps:
            by_page[target][gap] = 0 if self._fill is None else _clamped(self._fill, self._dtype)
            if present is not None:
                present[target][gap] = False
        return out, None if present is None else present.reshape(out.shape)

    def _prefetch(self, pages: Sequence[_Page], inner: tuple[slice, ...]) -> None:
        """Fetch the bytes of a window in a bucket together, so that the requests do not grow with its tiles."""
        if not (pages and in_bucket(pages[0].path)):
            return
        box = Box(vec(part.start for part in inner[1:4]), vec(part.stop for part in inner[1:4]))
        planes = range(inner[0].start, inner[0].stop)
        _, depth, height, *row = self._page_shape
        row_bytes = math.prod(row) * self._dtype.itemsize
        spans = []
        for page, plane in itertools.product(pages, planes):
            if page.plain:
                tops = ((plane * depth + z) * height + box.start[1] for z in range(box.start[0], box.stop[0]))
                spans += [(page.offsets[0] + top * row_bytes, box.shape[1] * row_bytes) for top in tops]
            else:
                indices = (plane * len(self._pieces) + index for index in self._pieces.overlapping(box))
                spans += [(page.offsets[index], page.counts[index]) for index in indices]
        with errors_named(pages[0].path):
            url_of(pages[0].path).open(afresh=False).prefetch(spans)

    def _decode_on_gpu(
        self,
        decode_tiles: TileDecoder,
        pages: list[_Page],
        inner: tuple[slice, ...],
        read_part: Callable[[_Part], None],
        out: np.ndarray,
    ) -> list[_Part] | None:
        """Have a GPU fill `out`, if it takes such tiles. Returns the parts that are left to read, or None for all."""
        if not (self._for_gpu and self._for_gpu.suits_gpu and out.size) or out.shape[-1] != self._page_shape[4]:
            return None
        planes = list(itertools.product(range(len(pages)), range(inner[0].start, inner[0].stop)))

        wrap = bytes if self._for_gpu.codec == "jpeg" else memoryview  # only JPEG's headers are searched

        def fetch(z: int, row: int, columns: range) -> list[Stream]:
            page = pages[planes[z][0]]
            first = planes[z][1] * len(self._pieces) + row * self._pieces.strides[1]
            with errors_named(page.path), open_binary(page.path, page.size) as file:
                stored = _fetch(file, page, range(first + columns.start, first + columns.stop), wrap)
            return [Stream(data, page.tables) for data in stored]

        def part_of(box: Box) -> _Part:
            place, plane = planes[box.start[0]]
            return place, (slice(plane, plane + 1), inner[1], *box.slices[1:], inner[4])

        window = Box((0, inner[2].start, inner[3].start), (len(planes), inner[2].stop, inner[3].stop))
        left = self._for_gpu.decode(
            decode_tiles, window, fetch, lambda box: read_part(part_of(box)), out.reshape(*window.shape, -1)
        )
        return None if left is None else list(map(part_of, left))

    def _bands(self, inner: tuple[slice, ...]) -> list[tuple[slice, ...]]:
        """A page's window in bands that share no tile or strip."""
        rows, side = inner[2], self._pieces.box_shape[1]
        row_values = math.prod(part.stop - part.start for a, part in enumerate(inner) if a != 2)
        spans = overlaps(rows.start, rows.stop, side * ceil_div(_BAND_VALUES, max(side * row_values, 1)))
        return [
            (*inner[:2], slice(rows.start + span.start, rows.start + span.stop), *inner[3:]) for _, _, span in spans
        ]

    def _read_page(self, page: _Page, inner: tuple[slice, ...], out: np.ndarray) -> list[tuple[Any, ...]]:
        """Fill `out`, and return the places in it for which the file holds no bytes."""
        self._prefetch([page], inner)  # the whole window may have been too large for that
        with errors_named(page.path):
            if page.plain and is_remote(page.path):
                self._read_rows(page, inner, out)
                return []
            if page.plain:
                out[:] = np.memmap(page.path, self._stored_dtype, "r", page.offsets[0], self._page_shape)[inner]
                return []
            with open_binary(page.path, page.size) as file, logged_damage() as damage:
                planes = enumerate(range(inner[0].start, inner[0].stop))
                return [
                    (at, *gap)
                    for at, plane in planes
                    for gap in self._read_plane(file, page, plane, inner, out[at], damage)
                ]

    def _read_rows(self, page: _Page, inner: tuple[slice, ...], out: np.ndarray) -> None:
        """Fill `out` from an uncompressed page that cannot be mapped."""
        _, depth, height, *row = self._page_shape
        row_bytes = math.prod(row) * self._dtype.itemsize
        rows = inner[2]
        step = max(_FETCHED_BYTES // row_bytes, 1)
        with open_binary(page.path, page.size) as file:
            for (plane, z), y in itertools.product(np.ndindex(out.shape[:2]), range(rows.start, rows.stop, step)):
                count = min(step, rows.stop - y)
                file.seek(
                    page.offsets[0] + (((inner[0].start + plane) * depth + inner[1].start + z) * height + y) * row_bytes
                )
                stored = np.frombuffer(file.read(count * row_bytes), self._stored_dtype).reshape(count, *row)
                out[plane, z, y - rows.start :][:count] = stored[:, inner[3], inner[4]]

    def _read_plane(
        self, file: BinaryIO, page: _Page, plane: int, inner: tuple[slice, ...], out: np.ndarray, damage: list[str]
    ) -> Iterator[tuple[slice, ...]]:
        grid = self._pieces
        box = Box(vec(part.start for part in inner[1:4]), vec(part.stop for part in inner[1:4]))
        planes, rows, columns = (overlaps(*span) for span in zip(box.start, box.stop, grid.box_shape, strict=True))
        for (z, from_z, to_z), (y, from_y, to_y) in itertools.product(planes, rows):
            first = plane * len(grid) + z * grid.strides[0] + y * grid.strides[1] + columns[0][0]
            indices = range(first, first + len(columns))
            stored = _fetch(file, page, indices)
            for index, data, (_, from_x, to_x) in zip(indices, stored, columns, strict=True):
                if not page.counts[index]:
                    yield to_z, to_y, to_x
                    continue
                try:
                    if len(data) < page.counts[index]:
                        raise ValueError("it is cut off")
                    if self._check:
                        self._check(data)
                    piece, *_ = self._decode(data, index, jpegtables=page.tables, jpegheader=self._header)
                    if damage:
                        raise ValueError(damage[0])
                    out[to_z, to_y, to_x] = piece[from_z, from_y, from_x, inner[4]]
                except (RuntimeError, ValueError) as error:
                    raise UserError(f"{page.path}: {self.kind} {index} cannot be decoded: {error}") from error


def _clamped(value: float, dtype: np.dtype) -> float:
    """The nearest value that the type can hold."""
    if not math.isfinite(value):
        return value if dtype.kind == "f" else 0
    if dtype.kind == "b":
        return bool(value)
    high = float(np.finfo(dtype).max) if dtype.kind == "f" else np.iinfo(dtype).max
    return min(max(value, -high if dtype.kind == "f" else np.iinfo(dtype).min), high)


def _page_of(page: Any, key: Any, url: str | None) -> _Page:
    if page is None:
        raise UserError(f"{key.parent.filehandle.path} lists planes that are missing: is a file of its set absent?")
    plain = key.is_final and page.is_contiguous
    file = page.parent.filehandle
    return _Page(url or file.path, file.size, page.dataoffsets, page.databytecounts, page.jpegtables, plain)


def _check_complete(page: _Page, pieces: int, kind: str) -> None:
    if not page.plain and min(len(page.offsets), len(page.counts)) < pieces:
        raise UserError(f"{page.path} is damaged: it lists {len(page.offsets):,} of its {pieces:,} {kind}s")
    size = page.size
    if operator.index(max(map(operator.add, page.offsets, page.counts))) > size:
        first = next(index for index, end in enumerate(map(operator.add, page.offsets, page.counts)) if end > size)
        raise UserError(f"{page.path} is cut off: {kind} {first} ends past its {size:,} bytes")


def _fetch(file: BinaryIO, page: _Page, indices: range, wrap: Callable[[bytes], Any] = bytes) -> list[bytes]:
    """The bytes of a row of pieces, in one read where they lie together. With `memoryview`, they are not copied."""
    spans = [(page.offsets[index], page.counts[index]) for index in indices]
    start, stop = min(offset for offset, _ in spans), max(map(sum, spans))
    if len(indices) > 1 and stop - start > 2 * sum(count for _, count in spans):
        return [_fetch(file, page, range(index, index + 1))[0] for index in indices]
    file.seek(start)
    data = wrap(file.read(stop - start))
    return [data[offset - start : offset - start + count] for offset, count in spans]
