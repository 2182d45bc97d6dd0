"""Trace a plane of labels into polygons along pixel edges, a strip of rows at a time.

A *patch* is a set of equal labels that are joined by their sides. Its outline is given by its corners, and a corner by
the four pixels around it. So strips need no stitching: a patch's corners are kept until a row does not contain it.
Sorted by row, they pair up into its horizontal edges, and sorted by column into its vertical ones.
"""

import numpy as np
import shapely
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from skimage.measure import label as find_patches

from pipeline.base.jit import jit

# `east` and `south` say which way the corner's two edges leave it.
_CORNER = np.dtype([("patch", "i4"), ("y", "i4"), ("x", "i4"), ("east", "?"), ("south", "?"), ("label", "i8")])


class Tracer:
    """Traces one plane. Give it the strips from top to bottom."""

    def __init__(self, width: int, min_hole: int = 0) -> None:
        self._min_hole = min_hole
        self._y = 0
        self._row = np.zeros(width, np.int64)  # the last one so far
        self._row_patches = np.zeros(width, np.int64)
        self.open_corners = np.empty(0, _CORNER)

    def add(self, strip: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The labels and polygons of the patches that end above the strip's last row. A row of 0 ends them all."""
        labels = np.zeros((len(strip) + 1, len(self._row) + 2), np.int64)
        labels[0, 1:-1], labels[1:, 1:-1] = self._row, strip
        patches, count = find_patches(labels, connectivity=1, return_num=True)
        # The shared row links the earlier patches to those of this strip.
        earlier = self._row_patches + count + 1
        links = coo_array((np.ones(len(earlier), bool), (patches[0, 1:-1], earlier)), shape=(earlier.max() + 1,) * 2)
        _, joined = connected_components(links, directed=False)
        new = _corners(labels, patches, self._y)
        self.open_corners["patch"] += count + 1
        corners = np.concatenate([self.open_corners, new])
        corners["patch"] = joined[corners["patch"]]
        self._y, self._row = self._y + len(strip), labels[-1, 1:-1]
        still_open, self._row_patches = np.unique(joined[patches[-1, 1:-1]], return_inverse=True)
        goes_on = np.isin(corners["patch"], still_open)
        self.open_corners = corners[goes_on]
        self.open_corners["patch"] = np.searchsorted(still_open, self.open_corners["patch"])
        return _polygons(corners[~goes_on], self._min_hole)


def _corners(labels: np.ndarray, patches: np.ndarray, top: int) -> np.ndarray:
    across, down = labels[:, 1:] != labels[:, :-1], labels[1:] != labels[:-1]
    y, x = np.nonzero((across[1:] | across[:-1]) & (down[:, 1:] | down[:, :-1]))
    around = {(south, east): labels[y + south, x + east] for south in (0, 1) for east in (0, 1)}
    found = []
    for (south, east), own in around.items():
        beside, over, opposite = (own == around[south ^ s, east ^ e] for s, e in ((0, 1), (1, 0), (1, 1)))
        concave = beside & over & ~opposite
        at = np.flatnonzero((own != 0) & (concave | ~(beside | over)))
        patch, inward = patches[y[at] + south, x[at] + east], concave[at]
        found.append(np.rec.fromarrays([patch, y[at] + top, x[at], inward ^ east, inward ^ south, own[at]], _CORNER))
    return np.concatenate(found)


def _polygons(corners: np.ndarray, min_hole: int) -> tuple[np.ndarray, np.ndarray]:
    if not len(corners):
        return np.empty(0, np.int64), np.empty(0, object)
    corners = corners[_order(corners, "y", "x", "east")]
    patch, y, x, south = (corners[name] for name in ("patch", "y", "x", "south"))
    # Where a patch meets itself at a point, its outline goes around the two pixels that are not its own. That gives
    # two rings that touch, which is valid, and never a ring that touches itself.
    twice = np.flatnonzero((patch[1:] == patch[:-1]) & (y[1:] == y[:-1]) & (x[1:] == x[:-1]))
    south[np.concatenate([twice, twice + 1])] ^= True
    by_column = _order(corners, "x", "y", "south")
    vertical = np.empty(len(corners), np.int64)
    vertical[by_column] = by_column.reshape(-1, 2)[:, ::-1].ravel()
    order, ring = _walk(vertical)
    rings = shapely.linearrings(np.column_stack([x[order], y[order]]), indices=ring)
    firsts = order[np.flatnonzero(np.diff(ring, prepend=-1))]
    shell = np.diff(patch[firsts], prepend=-1) != 0  # a patch's first corner is on its outer ring
    kept = shell | (shapely.area(shapely.polygons(rings)) >= min_hole) if min_hole else slice(None)
    return corners["label"][firsts[shell]], shapely.polygons(rings[kept], indices=np.cumsum(shell)[kept] - 1)


def _order(corners: np.ndarray, line: str, along: str, way: str) -> np.ndarray:
    place = corners[line].astype(np.int64) << 32 | corners[along] << 1 | corners[way]
    return np.lexsort((place, corners["patch"]))


@jit
def _walk(vertical: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The corners in order along their rings, and the ring of each. Corners 2i and 2i + 1 share a horizontal edge."""
    order, ring = np.empty_like(vertical), np.empty_like(vertical)
    seen = np.zeros(len(vertical) // 2, np.bool_)
    done = rings = 0
    for start in range(0, len(vertical), 2):
        corner, before = start, done
        while not seen[corner // 2]:
            seen[corner // 2] = True
            order[done], order[done + 1] = corner, corner ^ 1
            corner, done = vertical[corner ^ 1], done + 2
        ring[before:done] = rings
        rings += done > before
    return order, ring
