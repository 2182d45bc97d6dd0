"""Pixels that are slow to decode, kept in scratch for the other chunks that need them.

An image with no windows is decoded once, into small tiles. The first chunk to decode a slow tile leaves it in scratch,
and the next takes it away. No chunk waits for that: a tile that is absent or damaged is decoded again.
"""

import copy
import dataclasses
import math
import shutil
import tempfile
import threading
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np

from pipeline.base.errors import DamagedError, UserError
from pipeline.base.geometry import Box, Vec
from pipeline.sources.image import Image
from pipeline.sources.raster import HOST, Destination, Raster, overlapping
from pipeline.sources.readers.assemble import by_tiles
from pipeline.store import Store, holds
from pipeline.store.local import LocalStore
from pipeline.store.pieces import Piece, write_piece
from pipeline.store.urls import Location

MAX_PIECE = 2**32  # bytes that may be decoded at once
_LARGE = 2**24  # pixels in a tile that is as bad as none
_BLOCK = 2**20  # pixels of thin strips in one file
_SMALL_TILE = {"z": 16, "q": 16, "y": 512, "x": 1024}

_Position = tuple[int, ...]
_Tile = tuple[np.ndarray, np.ndarray | None]  # as `Raster.read` gives it


def decoded_once(raster: Raster, folder: Location | None) -> Raster:
    """The raster behind the cache, if it needs one.

    `folder` is one that all readers of this raster share, at most two levels below one that exists. Without it, or if
    it is in a bucket, the process has a temporary one.
    """
    piece = dict(zip(raster.axes, map(min, raster.tile, raster.shape), strict=True))
    size = math.prod(map(min, raster.tile, raster.shape)) * raster.dtype.itemsize
    if size > MAX_PIECE:
        raise UserError(
            f"{raster.name} is stored in pieces of {size:,} bytes, past the limit of {MAX_PIECE:,}: "
            "save it as a tiled TIFF, or as Zarr in smaller chunks"
        )
    in_strips = "y" in piece and 1 < piece.get("x", 0) == raster.shape[raster.axes.find("x")]
    if not in_strips and math.prod(piece.get(axis, 1) for axis in "zqyx") <= _LARGE:
        return raster
    blocks = _Blocks(raster, folder if isinstance(folder, Path) else None)
    return dataclasses.replace(raster, read=blocks.read, slow_tiles=False)


class _Blocks:
    """The cache of one raster. A *block* is what is decoded at once, and is stored as one piece of many small tiles."""

    def __init__(self, raster: Raster, folder: Path | None) -> None:
        self._raster = raster
        self._folder = folder
        self._lock = threading.Lock()
        self._y, self._x = raster.axes.find("y"), raster.axes.find("x")
        self._block = list(raster.tile)
        self._block[self._y] *= max(_BLOCK // math.prod(raster.tile), 1)
        self._tile = [
            min(_SMALL_TILE.get(axis, side), side) for axis, side in zip(raster.axes, self._block, strict=True)
        ]
        self._pieces: dict[_Position, Piece] = {}

    def read(self, selection: tuple[slice, ...], into: Destination) -> tuple[np.ndarray, np.ndarray | None]:
        raster = self._raster
        shape = tuple(part.stop - part.start for part in selection)
        if 2 * shape[self._x] > raster.shape[self._x] and 2 * raster.tile[self._y] < shape[self._y]:
            return raster.read(selection, into)  # most of what it decodes is wanted
        out = into.host_array(shape, raster.dtype)
        present = None
        for block, in_block, in_out in overlapping(selection, self._block):
            for tile, in_tile, target in overlapping(in_block, self._tile):
                values, stored_present = self._read_tile(block, tile)
                out[in_out][target] = values[in_tile]
                if stored_present is not None:
                    present = np.ones(shape, bool) if present is None else present
                    present[in_out][target] = stored_present[in_tile]
        return out, present

    def _read_tile(self, block: _Position, tile: _Position) -> tuple[np.ndarray, np.ndarray | None]:
        """A tile's values, and where they are present if some of the block's are not."""

        def read(piece: Piece) -> tuple[np.ndarray, np.ndarray | None]:
            has_gaps = f"present {tile}" in piece
            return piece[f"values {tile}"], piece[f"present {tile}"] if has_gaps else None

        with suppress(KeyError, DamagedError):
            return read(self._pieces[block])
        with self._lock:
            if self._folder is None:
                self._folder = Path(tempfile.mkdtemp(prefix="seamfree-"))
                weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        store = LocalStore(self._folder.parents[min(1, len(self._folder.parents) - 1)])  # in a run, its scratch
        folder = (self._folder / "-".join(map(str, block))).relative_to(store.root).as_posix()
        key = f"{folder}/pixels"
        tag = f"{store.root.name}/{key}"  # a run's scratch has the run's id in its name

        def stored() -> tuple[np.ndarray, np.ndarray | None] | None:
            with suppress(DamagedError):
                if holds(store, key):
                    return read(self._pieces.setdefault(block, Piece(store, key, tag)))
            return None

        self._pieces.pop(block, None)
        if found := stored():
            return found
        with store.lock(folder):
            if found := stored():  # another process has decoded it meanwhile
                return found
            write_piece(store, key, tag, self._decode(block))
        self._pieces[block] = Piece(store, key, tag)
        return read(self._pieces[block])

    def _decode(self, block: _Position) -> dict[str, np.ndarray]:
        sides = zip(block, self._block, self._raster.shape, strict=True)
        box = tuple(slice(at * side, min((at + 1) * side, length)) for at, side, length in sides)
        decoded = dict(zip(("values", "present"), self._raster.read(box, HOST), strict=True))
        tiles = overlapping([slice(0, span.stop - span.start) for span in box], self._tile)
        return {
            f"{name} {tile}": array[place]
            for tile, _, place in tiles
            for name, array in decoded.items()
            if array is not None
        }


def sharing_tiles(image: Image, core: Box, halo: Vec, store: Store, folder: str) -> Image:
    """Give the image as one chunk reads it. The name of the `folder` in scratch tells this run from any other."""
    raster = image.raster
    if not (raster.slow_tiles and isinstance(store, LocalStore)):  # in a bucket, it would take requests for each tile
        return image
    unshared = _unshared_spans(image, core, halo)

    def read(tile: tuple[slice, ...]) -> _Tile:
        if all(start <= tile[a].start and tile[a].stop <= stop for a, (start, stop) in unshared.items()):
            return raster.read(tile, HOST)
        return _take_or_leave(raster, tile, store, folder)

    sides = [side if a in unshared else None for a, side in enumerate(raster.tile)]
    image = copy.copy(image)
    image.raster = dataclasses.replace(raster, read=by_tiles(read, raster.shape, raster.dtype, sides))
    return image


def _unshared_spans(image: Image, core: Box, halo: Vec) -> dict[int, tuple[float, float]]:
    """The stored pixels that no other chunk reads: a start and a stop, by the number of each stored spatial axis."""
    spans = {}
    for a, axis in enumerate("zyx"):
        if axis in image.stored_axes:
            reach = halo[a] + image.mask_reach[a]
            origin = image.crop.start[a]
            ratio = image.ratios[a]
            start = float((origin + core.start[a] + reach) * ratio) if core.start[a] else -math.inf
            stop = float((origin + core.stop[a] - reach) * ratio) if core.stop[a] < image.crop.shape[a] else math.inf
            spans[image.stored_axes.index(axis)] = start, stop
    return spans


def _take_or_leave(raster: Raster, tile: tuple[slice, ...], store: Store, folder: str) -> _Tile:
    """Take a tile from the folder, or else decode it and leave it there."""
    key = f"{folder}/tiles/" + "-".join(f"{span.start}_{span.stop}" for span in tile)
    with suppress(DamagedError, OSError):  # a third chunk may take it at any moment
        piece = Piece(store, key, key)
        has_gaps = "present" in piece
        found = piece["values"], piece["present"] if has_gaps else None
        store.delete_tree(key)
        return found
    values, present = raster.read(tile, HOST)
    write_piece(store, key, key, {"values": values} | ({} if present is None else {"present": present}))
    return values, present
