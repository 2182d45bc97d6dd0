"""Trace one strip of a plane of labels along pixel edges. Strips are traced at the same time, and stitched later.

A *patch* is a set of equal labels that are joined by their sides. A strip has the pixel corners above each of its rows.
A *port* is where a path crosses between two strips: its row of corners, its column, and whether it goes up.
"""

from dataclasses import dataclass

import numpy as np

from pipeline.algorithms.union_find import union
from pipeline.base.jit import jit
from pipeline.export.paths import COLUMNS, ENTRY, EXIT, KEPT, LABEL, PATCH, PINCH, START, STOP, Paths
from pipeline.export.simplify import kept_corners

_EAST, _SOUTH, _WEST, _NORTH = range(4)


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
