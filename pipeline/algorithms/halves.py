"""Halve a box, and join the results of its halves into exactly what the undivided box gives."""

from collections.abc import Sequence

import numpy as np

from pipeline.algorithms.backend import Fragments
from pipeline.algorithms.run_lengths import RunLengths
from pipeline.algorithms.sums import SumLayout
from pipeline.algorithms.union_find import union
from pipeline.base.geometry import Box, vec
from pipeline.base.jit import jit


def halve(box: Box, axis: int) -> tuple[Box, Box]:
    """The two halves of a box along an axis, the lower one first."""
    middle = (box.start[axis] + box.stop[axis]) // 2
    stop, start = (vec(middle if a == axis else corner[a] for a in range(3)) for corner in (box.stop, box.start))
    return Box(box.start, stop), Box(start, box.stop)


def join_fragments(halves: Sequence[Fragments], boxes: Sequence[Box], axis: int, layout: SumLayout) -> Fragments:
    """The fragments of a core, from those of its two halves along `axis`."""
    (low, high), core = halves, Box(boxes[0].start, boxes[1].stop)
    # For each link across the cut, the index of its fragment in each half.
    faces = Box.of(boxes[0].shape).section(axis, boxes[0].shape[axis] - 1), Box.of(boxes[1].shape).section(axis, 0)
    linked = [half.runs.read(face)[low.crossings[axis]] - 1 for half, face in zip(halves, faces, strict=True)]
    firsts, numbers = _renumber(low.firsts, high.firsts, *linked)

    labels = np.empty(core.shape, np.uint32)
    for half, box, new in zip(halves, boxes, numbers, strict=True):
        half.runs.lookup(np.insert(new, 0, 0)).paint(Box.of(box.shape), labels, box.within(core))
    crossings = tuple(
        high.crossings[a] if a == axis else np.concatenate([low.crossings[a], high.crossings[a]], axis)
        for a in range(3)
    )
    sums = _join_sums(halves, numbers, linked, len(firsts), layout)
    return Fragments(RunLengths.encode(labels), firsts, sums, crossings)


def join_filtered(halves: Sequence[np.ndarray | None], boxes: Sequence[Box], axis: int) -> np.ndarray | None:
    """The filtered pixels of a core, from those of its halves. A half that is all masked has None."""
    if (known := next((half for half in halves if half is not None), None)) is None:
        return None
    filled = [
        np.zeros((len(known), *box.shape), known.dtype) if half is None else half
        for half, box in zip(halves, boxes, strict=True)
    ]
    return np.concatenate(filled, 1 + axis)


def _renumber(
    low_firsts: np.ndarray, high_firsts: np.ndarray, low_linked: np.ndarray, high_linked: np.ndarray
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The first pixels of the joined fragments in order, and for each half the new number, from 1, of each fragment."""
    firsts = np.sort(np.concatenate([low_firsts, high_firsts]), kind="stable")
    low_nodes, high_nodes = np.searchsorted(firsts, low_firsts), np.searchsorted(firsts, high_firsts)
    roots = _roots(len(firsts), low_nodes[low_linked], high_nodes[high_linked])
    is_root = roots == np.arange(len(roots))
    numbers = np.cumsum(is_root, dtype=np.uint32)[roots]
    return firsts[is_root], [numbers[low_nodes], numbers[high_nodes]]


@jit
def _roots(count: int, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Union-find over `count` nodes and the edges from `a` to `b`: the lowest node of each node's set."""
    parent = np.arange(count)
    for edge in range(len(a)):
        union(parent, a[edge], b[edge])
    for node in range(count):
        parent[node] = parent[parent[node]]
    return parent


def _join_sums(
    halves: Sequence[Fragments], numbers: list[np.ndarray], linked: list[np.ndarray], count: int, layout: SumLayout
) -> np.ndarray:
    """The sums of the joined fragments. Rows go straight to their place, and only those at the cut are merged."""
    sums = np.empty((count, layout.width), np.int64)
    for half, new in zip(halves, numbers, strict=True):
        sums[new - 1] = half.sums
    sums[numbers[0][linked[0]] - 1, : layout.lowest_at] = 0
    merges = (
        (np.add, slice(layout.lowest_at)),
        (np.minimum, slice(layout.lowest_at, layout.highest_at)),
        (np.maximum, slice(layout.highest_at, None)),
    )
    for half, new, members in zip(halves, numbers, map(np.unique, linked), strict=True):
        for merge, columns in merges:
            merge.at(sums[:, columns], new[members] - 1, half.sums[members, columns])
    return sums
