"""The adjacency graph of a label image: which labels touch, and across how many pixel faces.

*Edges* are rows of int64: the lower label, the higher label, and one or two weights. The first weight counts the faces
between the two, and the last is the area of those faces; where pixels are squares or cubes, they are one column. The
label 0 stands for all that is outside: masked pixels, and what lies beyond the image's edge.

Edges are made from *contacts*: the fragments of one chunk that touch, with their faces along each axis.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.algorithms.run_lengths import WORD, RunLengths
from pipeline.base.geometry import Vec, vec
from pipeline.base.jit import bit_count, inline, jit, trailing_zeros

_AREA_STEPS = 256  # in the area of a face across x
_SHORT = 24  # rows that are sorted by insertion

_SEARCHED = 16  # entries of a fragment's list; a neighbour that lies further back gets a new one


@dataclass(frozen=True)
class Adjacency:
    """The rule that says which pixel faces make labels neighbours, and what area each face has."""

    ndim: int
    axes: int  # labels are neighbours along the last 2 or 3 axes; along another, each faces the outside
    areas: Vec  # of a face across z, y and x, as the smallest integers with that ratio

    @classmethod
    def of(cls, sides: Sequence[float], axes: int) -> "Adjacency":
        """Make the rule for pixels with these sides."""
        areas = [min(max(round(_AREA_STEPS * sides[-1] / side), 1), _AREA_STEPS**2) for side in sides]
        return cls(len(sides), axes, vec(area // math.gcd(*areas) for area in areas))

    @property
    def names(self) -> list[str]:
        """The columns of an edge."""
        return ["low", "high", "faces", *(["area"] if self.areas != (1, 1, 1) else [])]

    def inside(self, contacts: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """The edges from a chunk's `contacts`, in any order. Some may be repeated."""
        return _relabel(contacts, labels, np.array(self.areas[-self.ndim :]), len(self.names))

    def borders(self, contacts: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """For each fragment number of a chunk, the faces and the area of its `contacts` with other labels."""
        return _add_borders(contacts, labels, np.array(self.areas[-self.ndim :]))

    def across(self, before: np.ndarray, after: np.ndarray, axis: int) -> np.ndarray:
        """The edges between two layers of labels that follow each other along an axis."""
        before, after = before.astype(np.int64).ravel(), after.astype(np.int64).ravel()
        if axis < 3 - self.axes:
            before, after = np.append(before, after), np.zeros(2 * len(after), np.int64)
        weights = (np.full(len(before), weight) for weight in (1, self.areas[axis]))
        return np.column_stack([before, after, *weights][: len(self.names)])


def merge_edges(edges: np.ndarray) -> np.ndarray:
    """List each pair of different labels once, with its weights added, in the order of (high, low).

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
def _add_borders(contacts: np.ndarray, labels: np.ndarray, areas: np.ndarray) -> np.ndarray:
    borders = np.zeros((len(labels), 2), np.int64)
    for row in range(len(contacts)):
        for end in range(2 if labels[contacts[row, 0]] != labels[contacts[row, 1]] else 0):
            for axis in range(len(areas)):
                borders[contacts[row, end], 0] += contacts[row, 2 + axis]
                borders[contacts[row, end], 1] += contacts[row, 2 + axis] * areas[axis]
    return borders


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


def contacts(runs: RunLengths, width: int, fragments: int, ndim: int, axes: int) -> np.ndarray:
    """Rows of uint32: a lower and a higher fragment number, and their faces along each of the `ndim` axes.

    They are in the order of the higher number, and a few pairs may come twice. The chunk is `width` pixels wide.
    Fragments touch along the last `axes` axes; along another, each touches the number 0, as at the mask.
    """
    room = ndim**2 * fragments + 1024
    while True:
        heads, entries = np.zeros(fragments + 1, np.uint32), np.empty((room, 5), np.uint32)
        used = _walk_runs(runs.starts, runs.first_runs, runs.values, width, axes < 3, heads, entries)
        if used < room:
            return _list_contacts(heads, entries[:used], ndim)
        room *= 4


@inline
def _add_contact(heads: np.ndarray, entries: np.ndarray, used: int, a: int, b: int, axis: int, faces: int) -> int:
    """Add faces to an entry in the list of the higher of two fragments. Returns the entries in use.

    An entry is the lower fragment, the next entry, and the faces along z, y and x. With no room, the last is reused.
    """
    low, high = min(a, b), max(a, b)
    at, left = heads[high], _SEARCHED
    while at and left and entries[at, 0] != low:
        at, left = entries[at, 1], left - 1
    if at == 0 or left == 0:
        at = np.uint32(min(used, len(entries) - 1))
        entries[at, 0], entries[at, 1], entries[at, 2], entries[at, 3], entries[at, 4] = low, heads[high], 0, 0, 0
        heads[high] = at
        used += 1
    entries[at, 2 + axis] += faces
    return used


@jit
def _walk_runs(
    starts: np.ndarray,
    first_runs: np.ndarray,
    values: np.ndarray,
    width: int,
    apart: bool,
    heads: np.ndarray,
    entries: np.ndarray,
) -> int:
    """Count the faces between runs of different values. With `apart`, planes face 0. Returns the entries needed.

    A row's pairs are first listed without a branch, which the processor could not predict.
    """
    used, words, one = 1, starts.shape[2], np.uint64(1)
    pairs = np.empty((2 * width + 2, 3), np.uint32)
    for z in range(starts.shape[0]):
        for y in range(starts.shape[1]):
            for axis in range(3):
                count = np.uint64(0)
                if axis == 2:
                    last = first_runs[z, y, words - 1] + bit_count(starts[z, y, words - 1])
                    for run in range(np.uint64(first_runs[z, y, 0] + 1), np.uint64(last)):
                        pairs[count, 0], pairs[count, 1], pairs[count, 2] = values[run], values[run - one], 1
                        count += np.uint64(values[run] != values[run - one])
                elif (y if axis else z) > 0:
                    other_z, other_y = (z, y - 1) if axis else (z - 1, y)
                    a, b = np.uint64(first_runs[z, y, 0]), np.uint64(first_runs[other_z, other_y, 0])
                    for word in range(words):
                        end = 1 << min(WORD, width - word * WORD)
                        a_ends, b_ends = starts[z, y, word] & ~1 | end, starts[other_z, other_y, word] & ~1 | end
                        left, ends = 0, a_ends | b_ends
                        while ends:
                            right, other = trailing_zeros(ends), values[b]
                            if apart and axis == 0:
                                pairs[count, 0], pairs[count, 1], pairs[count, 2] = other, 0, right - left
                                count, other = count + np.uint64(other != 0), np.uint32(0)
                            pairs[count, 0], pairs[count, 1], pairs[count, 2] = values[a], other, right - left
                            count += np.uint64(values[a] != other)
                            a, b = a + np.uint64(a_ends >> right & 1), b + np.uint64(b_ends >> right & 1)
                            left, ends = right, ends & ends - 1
                for pair in range(count):
                    used = _add_contact(heads, entries, used, pairs[pair, 0], pairs[pair, 1], axis, pairs[pair, 2])
            if used >= len(entries):
                return used
    return used


@jit
def _list_contacts(heads: np.ndarray, entries: np.ndarray, ndim: int) -> np.ndarray:
    rows, count = np.empty((len(entries) - 1, 2 + ndim), np.uint32), 0
    for high in range(len(heads)):
        at = heads[high]
        while at:
            rows[count, 0], rows[count, 1] = entries[at, 0], high
            for axis in range(ndim):
                rows[count, 2 + axis] = entries[at, 5 - ndim + axis]
            count, at = count + 1, entries[at, 1]
    return rows
