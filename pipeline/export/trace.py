"""Trace a plane of labels along pixel edges, strip by strip, and stitch the strips into rings from top to bottom.

A path has its own pixels on its right, with y down. So an outer ring has a positive area, and a hole a negative one.

A *patch* is a set of equal labels that are joined by their sides. A strip has the pixel corners above each of its rows.
A *port* is where a path crosses between two strips: its row of corners, its column, and whether it goes up.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.algorithms.union_find import lowest_joined, union
from pipeline.base.jit import inline, jit
from pipeline.export.simplify import kept_corners

# The columns of a path's row. A ring has an area; a chain has the ports at which it comes in and goes out.
START, STOP, PATCH, LABEL, AREA, ENTRY, EXIT = range(7)
COLUMNS = 7
KEPT, PINCH = 1, 2  # the flags of a point: it is in the outline; its label's pixels meet there by their corners alone
_EAST, _SOUTH, _WEST, _NORTH = range(4)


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


@dataclass(frozen=True)
class Detail:
    """What is left out of outlines, in pixels."""

    min_area: int = 0
    min_hole: int = 0
    simplify: float = 0


@dataclass(frozen=True)
class Strip:
    """The paths of a strip. Its patches are numbered from 1."""

    rings: Paths
    chains: Paths
    patches: int
    above: np.ndarray  # the patch of each pixel in the row above it, or 0
    last: np.ndarray  # the same in its last row


def trace_strip(above: np.ndarray, rows: np.ndarray, top: int, detail: Detail) -> Strip:
    """Trace some rows, which start at the row `top`. `above` is the row before them. A row of 0 must end a plane."""
    labels = np.zeros((len(rows) + 1, rows.shape[1] + 2), np.promote_types(rows.dtype, np.uint32))
    labels[0, 1:-1], labels[1:, 1:-1] = above, rows
    patches = np.empty(labels.shape, np.int32)
    count, edges = _find_patches(labels, patches)
    kept = kept_corners(labels, detail.simplify) if detail.simplify else np.empty((0, 0), bool)
    points, paths, chains = _walk(labels, patches, kept, top, edges)
    found = Paths(points, paths)
    rings = found[chains:].completed(detail.min_area, detail.min_hole)
    return Strip(rings, Paths.join([found[:chains]]), count, patches[0].copy(), patches[-1].copy())


@jit
def _find_patches(labels: np.ndarray, patches: np.ndarray) -> tuple[int, int]:
    """Number the patches, by union-find over runs. Returns their count, and that of the edges between labels."""
    height, width = labels.shape
    parent, runs, edges = np.zeros(labels.size + 1, np.int32), 0, 0
    for y in range(height):
        row, above, found, found_above = labels[y], labels[max(y - 1, 0)], patches[y], patches[max(y - 1, 0)]
        run = joined = 0
        for x in range(width):
            if x and row[x] != row[x - 1]:
                runs, edges = runs + (row[x] != 0), edges + 1
                run, joined = runs * (row[x] != 0), 0
                parent[run] = run
            found[x] = run
            if row[x] != above[x]:
                edges += 1
            elif y and found_above[x] != joined:
                joined = found_above[x]
                union(parent, run, joined)
    count = 0
    for run in range(1, runs + 1):  # a parent comes before its child, so by then its entry is already the patch
        count += parent[run] == run
        parent[run] = count if parent[run] == run else parent[parent[run]]
    for y in range(height):
        for x in range(width):
            patches[y, x] = parent[np.uint32(patches[y, x])]
    return count, edges


@jit
def _walk(
    labels: np.ndarray, patches: np.ndarray, kept: np.ndarray, top: int, edges: int
) -> tuple[np.ndarray, np.ndarray, int]:
    """The points and the rows of all paths, and how many of them are chains; those come first.

    A corner has the index of the pixel above and before it. Where it can, a path turns around its own pixel.
    """
    rows, width = labels.shape[0] - 1, labels.shape[1]
    flat, ahead_right = labels.reshape(-1), np.array([width + 1, width, 0, 1])
    points, paths = np.empty((2 * edges, 3), np.int32), np.empty((edges // 2 + 2 * width, COLUMNS), np.int64)
    passed = np.zeros(rows * width, np.bool_)  # whether a path has gone east from a corner
    filled = count = chains = 0
    for start in range(-2 * width, rows * width):
        if start >= 0:
            own = start + width + 1
            if own >= len(flat) or flat[own] == flat[start + 1] or flat[own] == 0 or passed[start]:
                continue
            passed[start] = True
            y, x, way = start // width, start % width + 1, _EAST
        else:
            x, way = start % width, _SOUTH if start < -width else _NORTH
            y = 0 if way == _SOUTH else rows - 1
            own = x if way == _SOUTH else rows * width + x + 1
            if x == width - 1 or flat[own] == 0 or flat[own] == flat[own + (1 if way == _SOUTH else -1)]:
                continue
            paths[count, ENTRY] = 2 * ((top + y + (way == _NORTH)) * width + x) + (way == _NORTH)
            chains += 1
        label = flat[own]
        paths[count, START], paths[count, PATCH], paths[count, LABEL] = filled, patches.reshape(-1)[own], label
        while 0 <= y < rows:
            corner = y * width + x
            right, left = flat[corner + ahead_right[way]] != label, flat[corner + ahead_right[way + 3 & 3]] == label
            is_kept = kept[y, x] if len(kept) else right or left
            if right or left or is_kept:
                points[filled, 0], points[filled, 1] = x, top + y
                points[filled, 2] = KEPT * is_kept + PINCH * (right and left)
                filled += 1
            way = way + (1 if right else 3 * left) & 3
            if way == _EAST:
                if passed[corner]:
                    break
                passed[corner] = True
            x, y = x + (way == _EAST) - (way == _WEST), y + (way == _SOUTH) - (way == _NORTH)
        paths[count, STOP] = filled
        paths[count, EXIT] = 2 * ((top + y + (way == _NORTH)) * width + x) + (way == _NORTH)
        count += 1
    return points, paths[:count], chains


class Stitcher:
    """It holds the paths of the patches that reach the last row so far, and numbers those patches from 1."""

    def __init__(self, detail: Detail) -> None:
        self._detail, self._chains, self._last, self._open = detail, Paths.none(3), None, 0
        self._rings: list[Paths] = []

    @property
    def corners(self) -> int:
        """The number of points that it holds."""
        return self._chains.corners + sum(rings.corners for rings in self._rings)

    def add(self, strip: Strip) -> Paths:
        """The rings of the patches that end in a strip: for each patch its outer ring, and then its holes."""
        for paths in (strip.rings, strip.chains):
            paths.rows[:, PATCH] += self._open
        above, last = (np.where(row, row + self._open, 0) for row in (strip.above, strip.last))
        roots = lowest_joined(self._open + strip.patches + 1, above if self._last is None else self._last, above)
        still_open = np.unique(np.append(0, roots[last]))
        numbers = np.zeros(len(roots), np.int64)
        numbers[still_open] = np.arange(len(still_open))
        self._last, self._open = numbers[roots[last]], len(still_open) - 1

        self._chains, closed = _link_chains(Paths.join([self._chains, strip.chains]))
        self._chains.rows[:, PATCH] = numbers[roots[self._chains.rows[:, PATCH]]]
        held, self._rings, ended = self._rings, [], []
        for rings in (*held, strip.rings, closed.completed(self._detail.min_area, self._detail.min_hole)):
            rings.rows[:, PATCH] = roots[rings.rows[:, PATCH]]
            goes_on = numbers[rings.rows[:, PATCH]] != 0
            ended.append(rings[~goes_on])
            if len(rest := rings[goes_on]):
                rest.rows[:, PATCH] = numbers[rest.rows[:, PATCH]]
                self._rings.append(rest if 2 * rest.corners > len(rest.points) else Paths.join([rest]))

        found = Paths.join(ended)
        patches, areas = found.rows[:, PATCH], found.rows[:, AREA]
        # The holes of a patch whose outer ring was too small leave it with a negative area.
        large = np.flatnonzero(np.bincount(patches, areas)[patches] >= max(self._detail.min_area, 1))
        return found[large[np.lexsort((areas[large] < 0, patches[large]))]]


def _link_chains(chains: Paths) -> tuple[Paths, Paths]:
    """Join the chains that meet at ports. Returns those that are still open, and those that have closed."""
    entries, exits = chains.rows[:, ENTRY], chains.rows[:, EXIT]
    order = np.argsort(entries)
    following = np.append(order, -1)[entries[order].searchsorted(exits)]
    following[entries[following] != exits] = -1
    order, firsts, still_open = _follow(following)
    joined = Paths.join([chains[order]])
    rows, lasts = joined.rows[firsts[:-1]], joined.rows[firsts[1:] - 1]
    rows[:, STOP], rows[:, EXIT] = lasts[:, STOP], lasts[:, EXIT]
    return Paths(joined.points, rows[:still_open]), Paths(joined.points, rows[still_open:])


@jit
def _follow(following: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """The chains in order along their paths, where each path starts in that order, and how many are open."""
    is_first, taken = np.ones(len(following) + 1, np.bool_), np.zeros(len(following), np.bool_)
    for chain in following:
        is_first[chain] = False
    order, firsts = np.empty(len(following), np.int64), np.zeros(len(following) + 1, np.int64)
    done = paths = still_open = 0
    for closed in range(2):
        for start in range(len(following)):
            if not taken[start] and (closed or is_first[start]):
                chain = start
                while chain >= 0 and not taken[chain]:
                    order[done], taken[chain] = chain, True
                    chain, done = following[chain], done + 1
                paths, still_open = paths + 1, still_open + 1 - closed
                firsts[paths] = done
    return order, firsts[: paths + 1], still_open
