"""Overlapping tiles, and the rule that joins the labels which a function gave each of them.

1. Seams run along the middle of the overlaps. They cut the image into *cores*, one in each tile.
2. In each overlap, both tiles' labels are cut into face-connected pieces. An IoU above 0.5 joins their labels.
3. A group of labels is dropped if its pixels in cores are under half of its largest label.
4. Each pixel comes from the tile whose core holds it. A label that is kept and joined nothing also takes its pixels
   beyond its core, where those are free; the first tile wins.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline.base.geometry import Box, Grid, Vec, ceil_div, vec
from pipeline.base.jit import jit


@dataclass(frozen=True)
class Tiling:
    """Tiles of one shape, numbered in raster order. The last along an axis is moved back to end with the image."""

    shape: Vec  # of the image
    tile: Vec  # no larger than the image
    overlap: Vec  # less than the tile

    @cached_property
    def grid(self) -> Grid:
        """A grid with one pixel for each tile."""
        sides = zip(self.shape, self.tile, self.overlap, strict=True)
        return Grid(vec(1 + ceil_div(length - side, side - overlap) for length, side, overlap in sides), (1, 1, 1))

    @cached_property
    def _starts(self) -> list[np.ndarray]:
        sides = zip(self.shape, self.tile, self.overlap, self.grid.shape, strict=True)
        return [
            np.minimum(np.arange(count) * (side - overlap), length - side) for length, side, overlap, count in sides
        ]

    @cached_property
    def _seams(self) -> list[np.ndarray]:
        sides = zip(self._starts, self.tile, self.shape, strict=True)
        return [np.r_[0, (starts[:-1] + side + starts[1:]) // 2, length] for starts, side, length in sides]

    def __len__(self) -> int:
        return len(self.grid)

    def box(self, index: int) -> Box:
        """The pixels of a tile."""
        places = zip(self._starts, self.grid.position(index), strict=True)
        return Box.of(self.tile).shift(vec(starts[at] for starts, at in places))

    def core(self, index: int) -> Box:
        """The pixels between a tile's seams."""
        places = list(zip(self._seams, self.grid.position(index), strict=True))
        return Box(vec(seams[at] for seams, at in places), vec(seams[at + 1] for seams, at in places))

    def following(self, index: int) -> Iterator[int]:
        """List the next tile along each axis, where there is one that overlaps."""
        for axis, at in enumerate(self.grid.position(index)):
            if at + 1 < self.grid.shape[axis] and self.overlap[axis]:
                yield index + self.grid.strides[axis]

    def meeting(self, box: Box) -> list[int]:
        """List the tiles that meet a box, in order."""
        sides = zip(self._starts, self.tile, box.start, box.stop, strict=True)
        spans = (range(*starts.searchsorted([start - side + 1, stop])) for starts, side, start, stop in sides)
        return [int(np.dot(position, self.grid.strides)) for position in itertools.product(*spans)]

    @property
    def ids_per_tile(self) -> int:
        """A label's *id* is its own number plus this times its tile's."""
        return math.prod(self.tile) + 1


@jit
def count_labels(labels: np.ndarray, count: int) -> np.ndarray:
    """Count the pixels of the labels 1 up to `count`. `np.bincount` would keep the GIL from the user's function."""
    sizes = np.zeros(count, np.int64)
    for z, y in np.ndindex(labels.shape[:2]):
        for label in labels[z, y]:
            if label:
                sizes[label] += 1
    return sizes


@jit
def paste_tile(
    labels: np.ndarray, ids: np.ndarray, alone: np.ndarray, start: Vec, stop: Vec, at: Vec, out: np.ndarray
) -> None:
    """Paste some of a tile's labels at a place in `out`, after those of the tiles before it.

    In its core, from `start` to `stop`, a label has one of `ids`. A free pixel beyond it gets one of `alone`.
    """
    for z, y in np.ndindex(labels.shape[:2]):
        meets_core = start[0] <= z < stop[0] and start[1] <= y < stop[1]
        row = out[at[0] + z, at[1] + y, at[2] :]
        for x, label in enumerate(labels[z, y]):
            if meets_core and start[2] <= x < stop[2] and ids[label]:
                row[x] = ids[label]
            elif alone[label] and not row[x]:
                row[x] = alone[label]


def matching_labels(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Find the labels that two tiles join, from their pixels in the overlap. Returns each pair once, as rows."""
    from skimage.measure import label

    both = (first != 0) & (second != 0)
    ours, theirs = (label(each, connectivity=1).astype(np.int64) for each in (first, second))
    _, at, shared = np.unique(ours[both] * (theirs.max() + 1) + theirs[both], return_index=True, return_counts=True)
    total = np.bincount(ours.ravel())[ours[both][at]] + np.bincount(theirs.ravel())[theirs[both][at]]
    at = at[2 * shared > total - shared]
    return np.unique(np.column_stack([first[both][at], second[both][at]]).astype(np.int64), axis=0)


def is_kept(in_cores: np.ndarray, largest: np.ndarray) -> np.ndarray:
    """Tell which groups stay, from their pixels in cores and those of their largest labels."""
    return 2 * in_cores >= largest


def join_labels(ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Group the labels of some pairs. `ends` is (pair, 2, 3): each label's id, its pixels, and those in its core.

    Returns the ids in order, and for each the lowest id of its group, or 0 if the group is dropped.
    """
    from scipy import sparse

    ends = ends.reshape(-1, 3)
    ids, at, nodes = np.unique(ends[:, 0], return_index=True, return_inverse=True)
    links = sparse.coo_array((np.ones(len(nodes) // 2, bool), (nodes[::2], nodes[1::2])), (len(ids), len(ids)))
    count, groups = sparse.csgraph.connected_components(links, directed=False)
    largest = np.zeros(count, np.int64)
    np.maximum.at(largest, groups, ends[at, 1])
    lowest = ids[np.unique(groups, return_index=True)[1]]
    return ids, (lowest * is_kept(np.bincount(groups, ends[at, 2], count), largest))[groups]
