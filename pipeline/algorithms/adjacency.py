"""The adjacency graph of a label image: which labels touch, and across how many pixel faces.

*Edges* are rows of int64: the lower label, the higher label, and one or two weights. The first weight counts the faces
between the two, and the last is the area of those faces; where pixels are squares or cubes, they are one column. The
label 0 stands for all that is outside: masked pixels, and what lies beyond the image's edge.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.base.geometry import Vec, vec
from pipeline.base.jit import inline, jit

_AREA_STEPS = 256  # in the area of a face across x
_SHORT = 24  # rows that are sorted by insertion


@dataclass(frozen=True)
class Adjacency:
    """Which pixel faces make labels neighbours, and what each counts for."""

    ndim: int
    axes: int  # labels are neighbours along the last 2 or 3 axes; along another, each faces the outside
    areas: Vec  # of a face across z, y and x, as the smallest integers with that ratio

    @classmethod
    def of(cls, sides: Sequence[float], axes: int) -> "Adjacency":
        """For pixels with these sides."""
        areas = [min(max(round(_AREA_STEPS * sides[-1] / side), 1), _AREA_STEPS**2) for side in sides]
        return cls(len(sides), axes, vec(area // math.gcd(*areas) for area in areas))

    @property
    def names(self) -> list[str]:
        """The columns of an edge."""
        return ["low", "high", "faces", *(["area"] if self.areas != (1, 1, 1) else [])]

    def inside(self, contacts: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """The edges from a chunk's `contacts`, in any order. Some may be repeated."""
        return _relabel(contacts, labels, np.array(self.areas[-self.ndim :]), len(self.names))

    def across(self, before: np.ndarray, after: np.ndarray, axis: int) -> np.ndarray:
        """The edges between two layers of labels that follow each other along an axis."""
        before, after = before.astype(np.int64).ravel(), after.astype(np.int64).ravel()
        if axis < 3 - self.axes:
            before, after = np.append(before, after), np.zeros(2 * len(after), np.int64)
        weights = (np.full(len(before), weight) for weight in (1, self.areas[axis]))
        return np.column_stack([before, after, *weights][: len(self.names)])


def merge_edges(edges: np.ndarray) -> np.ndarray:
    """Each pair of different labels once, with its weights added, in the order of (high, low).

    The two labels of a row may come in either order.
    """
    ordered = _sort_edges(np.ascontiguousarray(edges))
    return ordered[: _add_repeats(ordered)]


@jit
def _relabel(contacts: np.ndarray, labels: np.ndarray, areas: np.ndarray, columns: int) -> np.ndarray:
    edges, count = np.empty((len(contacts), columns), np.int64), 0
    for row in range(len(contacts)):
        a, b, faces, area = labels[contacts[row, 0]], labels[contacts[row, 1]], 0, 0
        for axis in range(len(areas)):
            faces, area = faces + contacts[row, 2 + axis], area + contacts[row, 2 + axis] * areas[axis]
        edges[count, 0], edges[count, 1], edges[count, 2], edges[count, columns - 1] = min(a, b), max(a, b), faces, area
        count += a != b
    return edges[:count]


@jit
def _sort_edges(edges: np.ndarray) -> np.ndarray:
    """A bucket sort by the higher label, which drops loops. Nearly every bucket then holds only a few rows."""
    lowest, highest, shift = 2**62, 0, 0
    for row in range(len(edges)):
        high = max(edges[row, 0], edges[row, 1])
        lowest, highest = min(lowest, high), max(highest, high)
    while highest - lowest >> shift > len(edges):
        shift += 1
    stops = np.zeros(max(highest - lowest >> shift, 0) + 2, np.int64)
    for row in range(len(edges)):
        stops[(max(edges[row, 0], edges[row, 1]) - lowest >> shift) + 1] += edges[row, 0] != edges[row, 1]
    for bucket in range(1, len(stops)):
        stops[bucket] += stops[bucket - 1]
    out = np.empty((stops[-1], edges.shape[1]), np.int64)
    for row in range(len(edges)):
        low, high = min(edges[row, 0], edges[row, 1]), max(edges[row, 0], edges[row, 1])
        if low != high:
            at = stops[high - lowest >> shift]
            stops[high - lowest >> shift] += 1
            out[at, 0], out[at, 1] = low, high
            for column in range(2, edges.shape[1]):
                out[at, column] = edges[row, column]
    start = 0
    for bucket in range(len(stops)):
        _sort_rows(out, start, stops[bucket])
        start = stops[bucket]
    return out


@inline
def _is_before(rows: np.ndarray, a: int, b: int) -> bool:
    return rows[a, 1] < rows[b, 1] or (rows[a, 1] == rows[b, 1] and rows[a, 0] < rows[b, 0])


@inline
def _sort_rows(rows: np.ndarray, start: int, stop: int) -> None:
    """Shell's sort, which for a few rows is an insertion sort."""
    gap = 1
    while gap * _SHORT < stop - start:
        gap = gap * 9 // 4 + 1 | 1
    while True:
        for row in range(start + gap, stop):
            while row - gap >= start and _is_before(rows, row, row - gap):
                for column in range(rows.shape[1]):
                    rows[row, column], rows[row - gap, column] = rows[row - gap, column], rows[row, column]
                row -= gap
        if gap == 1:
            break
        gap = gap * 4 // 9 | 1


@jit
def _add_repeats(edges: np.ndarray) -> int:
    """Close up sorted edges over their repeats. Returns their new count."""
    count = 0
    for row in range(len(edges)):
        repeats = count > 0 and edges[row, 0] == edges[count - 1, 0] and edges[row, 1] == edges[count - 1, 1]
        count += not repeats
        for column in range(edges.shape[1]):
            edges[count - 1, column] = edges[row, column] + (edges[count - 1, column] if repeats and column > 1 else 0)
    return count
