"""Stitch the strips of a plane, from top to bottom, into the rings of complete patches."""

import numpy as np

from pipeline.algorithms.union_find import union
from pipeline.base.jit import jit
from pipeline.export.paths import AREA, ENTRY, EXIT, PATCH, STOP, Paths
from pipeline.export.trace import Detail, Strip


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
        roots = _roots(self._open + strip.patches + 1, above if self._last is None else self._last, above)
        still_open = np.unique(np.append(0, roots[last]))
        numbers = np.zeros(len(roots), np.int64)
        numbers[still_open] = np.arange(len(still_open))
        self._last, self._open = numbers[roots[last]], len(still_open) - 1

        self._chains, closed = _link(Paths.join([self._chains, strip.chains]))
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


def _link(chains: Paths) -> tuple[Paths, Paths]:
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


@jit
def _roots(count: int, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The lowest of the patches that each one is joined to, where those in `a` are joined to those in `b`."""
    parent = np.arange(count)
    for at in range(len(a)):
        union(parent, np.int64(a[at]), np.int64(b[at]))
    for patch in range(count):
        parent[patch] = parent[parent[patch]]
    return parent
