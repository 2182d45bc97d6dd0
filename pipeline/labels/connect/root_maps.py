"""A *root map* is the stored outcome of union-find over some pairs of linked fragments: the root of each member."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from pipeline.algorithms.union_find import union
from pipeline.base.jit import jit
from pipeline.store.pieces import Piece, Sections

BYTES_PER_PAIR = 32  # at the peak of `join`, if no fragment is in two pairs
_SECTION = 2**20  # members that a reader of a root map holds at once


def join(read_pairs: Callable[[], Iterable[np.ndarray]], count: int) -> Sections:
    """The root map of `count` pairs. It reads them twice, as arrays of (n, 2), so that it need not hold them."""
    names, filled = np.empty(2 * count, np.int64), 0
    for pairs in read_pairs():
        names[filled : filled + pairs.size] = pairs.reshape(-1)
        filled += pairs.size
    names.sort()
    names = names[: _drop_repeats(names)]
    parent = np.arange(len(names), dtype=np.int32 if len(names) < 2**31 else np.int64)
    for pairs in read_pairs():
        _unite(parent, names.searchsorted(pairs))
    roots = _keep_members(names, parent)
    members = names[: len(roots)]
    stops = np.minimum(np.arange(_SECTION, len(members) + _SECTION, _SECTION), len(members))
    return Sections(members[::_SECTION], stops, members, roots)


def read_map(stored: Piece, lowest: int, highest: int) -> Iterator[list[np.ndarray]]:
    """The members and roots in those sections of a root map that may have members from `lowest` to `highest`."""
    keys, _ = stored.counts("map")
    first, last = keys.searchsorted([lowest, highest], "right").tolist()
    for key in keys[max(first - 1, 0) : last].tolist():
        yield stored.rows("map", key, key + 1)


def apply_map(stored: Piece, names: np.ndarray) -> None:
    """Replace each name that is a member in a stored root map by its root."""
    for members, roots in read_map(stored, names.min(), names.max()) if names.size else ():
        replace_members(names, members, roots)


def replace_members(names: np.ndarray, members: np.ndarray, roots: np.ndarray) -> None:
    """Replace each name that is among `members`, which are in order, by its root."""
    if len(members):
        places = np.minimum(members.searchsorted(names), len(members) - 1)
        np.copyto(names, roots[places], where=members[places] == names)


@jit
def _drop_repeats(names: np.ndarray) -> int:
    """Close up a sorted array over its repeats. Returns its new length."""
    count = 0
    for name in names:
        if count == 0 or names[count - 1] != name:
            names[count] = name
            count += 1
    return count


@jit
def _unite(parent: np.ndarray, pairs: np.ndarray) -> None:
    for pair in range(len(pairs)):
        union(parent, pairs[pair, 0], pairs[pair, 1])


@jit
def _keep_members(names: np.ndarray, parent: np.ndarray) -> np.ndarray:
    """Close up `names` over those that are roots. Returns the root of each that is left."""
    count = 0
    for node in range(len(parent)):
        parent[node] = parent[parent[node]]
        count += parent[node] != node
    roots, count = np.empty(count, np.int64), 0
    for node in range(len(parent)):
        if parent[node] != node:
            roots[count] = names[parent[node]]
            count += 1
    count = 0
    for node in range(len(parent)):
        if parent[node] != node:
            names[count] = names[node]
            count += 1
    return roots
