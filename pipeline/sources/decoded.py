"""Decode only once what cannot be read by window: a PNG, a JPEG, wide strips, or tiles of a great size.

The pixels go into plain files, which threads and processes then map.
"""

import dataclasses
import itertools
import math
import shutil
import tempfile
import threading
import weakref
from pathlib import Path

import numpy as np

from pipeline.base.errors import UserError
from pipeline.base.files import atomic_path
from pipeline.sources.raster import Allocator, Raster, overlaps

MAX_PIECE = 2**32  # bytes that may be decoded at once
_LARGE = 2**24  # pixels in a tile that is as bad as none
_BLOCK = 2**20  # pixels of thin strips in one file


def decoded_once(raster: Raster, folder: Path | None) -> Raster:
    """`folder` is one that all readers of this raster share. Without it, the process has a temporary one."""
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
    return dataclasses.replace(raster, read=_Blocks(raster, folder).read)


class _Blocks:
    def __init__(self, raster: Raster, folder: Path | None) -> None:
        self._raster, self._folder, self._lock = raster, folder, threading.Lock()
        self._y, self._x = raster.axes.find("y"), raster.axes.find("x")
        self._block = list(raster.tile)
        self._block[self._y] *= max(_BLOCK // math.prod(raster.tile), 1)

    def read(self, selection: tuple[slice, ...], allocate: Allocator) -> tuple[np.ndarray, np.ndarray | None]:
        raster, shape = self._raster, tuple(part.stop - part.start for part in selection)
        if 2 * shape[self._x] > raster.shape[self._x] and 2 * raster.tile[self._y] < shape[self._y]:
            return raster.read(selection, allocate)  # most of what it decodes is wanted
        out, present = allocate(shape, raster.dtype), None
        spans = (overlaps(part.start, part.stop, side) for part, side in zip(selection, self._block, strict=True))
        for position, source, target in (zip(*pieces, strict=True) for pieces in itertools.product(*spans)):
            values, gaps = self._files(position)
            out[target] = np.load(values, mmap_mode="r")[source]
            if raster.has_gaps and gaps.exists():
                present = np.ones(shape, bool) if present is None else present
                present[target] = np.load(gaps, mmap_mode="r")[source]
        return out, present

    def _files(self, position: tuple[int, ...]) -> tuple[Path, Path]:
        """The file of a block's values, and that of where they are present, which exists only if some are not."""
        from filelock import FileLock

        with self._lock:
            if self._folder is None:
                self._folder = Path(tempfile.mkdtemp(prefix="seamfree-"))
                weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        name = "-".join(map(str, position))
        values, gaps = self._folder / f"{name}.npy", self._folder / f"{name}.present.npy"
        if not values.exists():
            with FileLock(self._folder / f"{name}.lock"):
                if not values.exists():
                    sides = zip(position, self._block, self._raster.shape, strict=True)
                    block = tuple(slice(at * side, min((at + 1) * side, length)) for at, side, length in sides)
                    pixels, present = self._raster.read(block, np.empty)
                    for path, array in ((gaps, present), (values, pixels)):
                        if array is not None:
                            with atomic_path(path) as partial, partial.open("wb") as file:
                                np.save(file, array)
        return values, gaps
