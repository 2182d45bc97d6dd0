"""Paths along pixel edges: closed *rings*, and *chains* that leave a strip of rows at both ends.

A path has its own pixels on its right, with y down. So an outer ring has a positive area, and a hole a negative one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.base.jit import inline, jit

# The columns of a path's row. A ring has an area; a chain has the ports at which it comes in and goes out.
START, STOP, PATCH, LABEL, AREA, ENTRY, EXIT = range(7)
COLUMNS = 7
KEPT, PINCH = 1, 2  # the flags of a point: it is in the outline; its label's pixels meet there by their corners alone


@dataclass(frozen=True)
class Paths:
    """Some paths. A point is x and y, and until its ring is complete, its flags."""

    points: np.ndarray  # of int32
    rows: np.ndarray  # of int64

    @classmethod
    def none(cls, width: int) -> "Paths":
        """No paths, with points of so many columns."""
        return cls(np.empty((0, width), np.int32), np.empty((0, COLUMNS), np.int64))

    @classmethod
    def join(cls, parts: Sequence["Paths"]) -> "Paths":
        """All paths of some parts, with no points but their own, in order."""
        rows = np.concatenate([part.rows for part in parts])
        lengths = rows[:, STOP] - rows[:, START]
        rows[:, STOP] = np.cumsum(lengths)
        rows[:, START] = rows[:, STOP] - lengths
        points, filled = np.empty((int(lengths.sum()), parts[0].points.shape[1]), np.int32), 0
        for part in parts:
            filled = _copy(part.points, np.ascontiguousarray(part.rows), points, filled)
        return cls(points, rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: np.ndarray | slice) -> "Paths":
        """Some of the paths. They share the points of all."""
        return Paths(self.points, self.rows[which])

    @property
    def corners(self) -> int:
        """The number of points on its paths."""
        return int((self.rows[:, STOP] - self.rows[:, START]).sum())

    def completed(self, min_area: int, min_hole: int) -> "Paths":
        """Closed paths as valid rings of their kept points, without the outer rings and holes that are too small.

        A path that passes a point twice is cut there into two rings. They touch, which is valid.
        """
        return Paths(*_complete(self.points, np.ascontiguousarray(self.rows), min_area, min_hole))


@jit
def _copy(points: np.ndarray, rows: np.ndarray, out: np.ndarray, filled: int) -> int:
    source, target, width = points.reshape(-1), out.reshape(-1), points.shape[1]
    for row in range(len(rows)):
        to, some = target[filled * width :], source[rows[row, START] * width : rows[row, STOP] * width]
        for at in range(len(some)):
            to[at] = some[at]
        filled += rows[row, STOP] - rows[row, START]
    return filled


@jit
def _complete(points: np.ndarray, rows: np.ndarray, min_area: int, min_hole: int) -> tuple[np.ndarray, np.ndarray]:
    total = longest = 0
    for row in range(len(rows)):
        total, longest = total + rows[row, STOP] - rows[row, START], max(longest, rows[row, STOP] - rows[row, START])
    out, rings = np.empty((total, 2), np.int32), np.empty((total // 4, COLUMNS), np.int64)
    stack, filled, count = np.empty(longest + 1, np.int64), 0, 0
    pinches = {np.int64(-1): 0}  # the place on the stack of each pinch that the path has passed once
    for row in range(len(rows)):
        height = 0
        for at in range(rows[row, START], rows[row, STOP] + 1):
            bottom = height
            if at == rows[row, STOP]:
                bottom = 0
            elif points[at, 2] & PINCH:
                key = np.int64(points[at, 1]) << 32 | points[at, 0]
                if key in pinches:
                    bottom = pinches[key]
                else:
                    pinches[key] = height
            if bottom < height:
                area = _area(points, stack[bottom:height])
                if area >= min_area if area > 0 else -area >= min_hole:
                    rings[count, START], rings[count, AREA] = filled, area
                    for place in stack[bottom:height]:
                        if points[place, 2] & KEPT:
                            out[filled, 0], out[filled, 1] = points[place, 0], points[place, 1]
                            filled += 1
                    rings[count, STOP], rings[count, PATCH], rings[count, LABEL] = (
                        filled,
                        rows[row, PATCH],
                        rows[row, LABEL],
                    )
                    count += 1
            stack[bottom], height = at, bottom + 1
        if len(pinches):
            pinches.clear()
    return out[:filled].copy(), rings[:count].copy()


@inline
def _area(points: np.ndarray, places: np.ndarray) -> int:
    area, before = 0, places[-1]
    for place in places:
        area += np.int64(points[place, 0]) * (points[place, 1] - points[before, 1])
        before = place
    return area
