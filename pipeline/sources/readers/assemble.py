"""Build a reader of any window from simpler ones."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from pipeline.sources.raster import Allocator, ReadWindow, overlaps

ReadCell = Callable[[tuple[slice, ...]], tuple[np.ndarray, np.ndarray | None]]
ReadMask = Callable[[slice, slice], np.ndarray]  # rows and columns; 0 where masked


def by_cells(read: ReadCell, shape: Sequence[int], dtype: np.dtype, cell: Sequence[int | None]) -> ReadWindow:
    """A reader of windows that asks `read` only for entire cells of a fixed grid, such as planes or tiles.

    Along an axis whose `cell` is None, the window's own slice is passed on. `read` may leave out axes of length 1, and
    its second array may be any that broadcasts.
    """

    def spans(part: slice, side: int | None, length: int) -> list[tuple[slice, slice, slice]]:
        if side is None:
            return [(part, slice(None), slice(None))]
        met = overlaps(part.start, part.stop, side)
        return [(slice(at * side, min((at + 1) * side, length)), source, target) for at, source, target in met]

    def read_window(selection: tuple[slice, ...], allocate: Allocator) -> tuple[np.ndarray, np.ndarray | None]:
        out, present = allocate(_shape(selection), dtype), None
        for pieces in itertools.product(*map(spans, selection, cell, shape)):
            asked, source, target = zip(*pieces, strict=True)
            values, kept = read(asked)
            out[target] = values.reshape(_shape(asked))[source]
            if kept is not None and not kept.all():
                present = np.ones(out.shape, bool) if present is None else present
                present[target] = np.broadcast_to(kept, _shape(asked))[source]
        return out, present

    return read_window


def with_mask(read: ReadWindow, read_mask: ReadMask, axes: str) -> ReadWindow:
    """A reader that also finds no data where a mask along y and x is 0."""

    def read_masked(selection: tuple[slice, ...], allocate: Allocator) -> tuple[np.ndarray, np.ndarray | None]:
        values, present = read(selection, allocate)
        kept = read_mask(selection[axes.index("y")], selection[axes.index("x")])
        if kept.all():
            return values, present
        kept = np.expand_dims(kept != 0, [a for a, axis in enumerate(axes) if axis not in "yx"])
        return values, np.broadcast_to(kept, values.shape) if present is None else present & kept

    return read_masked


def _shape(selection: Sequence[slice]) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in selection)
