"""Choose the corners that simplified outlines keep.

This is Visvalingam and Whyatt's rule on the graph of all borders in a strip. A corner is dropped if it cuts off a small
triangle that holds no other corner, so no border crosses another and no ring collapses. The corners at which three
labels meet stay, and so do those at which a border leaves the strip.
"""

import numpy as np

from pipeline.base.jit import inline, jit

_X, _Y, _FREE, _NEIGHBOURS = range(4)  # the columns of a corner; it has four for its neighbours, which may be -1


def kept_corners(labels: np.ndarray, tolerance: float) -> np.ndarray:
    """For each corner between four of some labels, whether it stays. A dropped one cuts off under `tolerance`²."""
    kept = np.zeros((labels.shape[0] - 1, labels.shape[1] - 1), bool)
    _drop(_link(labels, kept), kept, 2.0 * tolerance * tolerance)
    return kept


@jit
def _link(labels: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Mark the corners at which a border turns, branches or leaves. Returns their rows."""
    height, width = kept.shape
    for y in range(height):
        for x in range(width):
            up, down = labels[y, x] != labels[y, x + 1], labels[y + 1, x] != labels[y + 1, x + 1]
            level = (labels[y, x] != labels[y + 1, x]) | (labels[y, x + 1] != labels[y + 1, x + 1])
            kept[y, x] = (up | down) & (level | (y == 0) | (y == height - 1))
    corners, above, count = np.full((kept.sum(), _NEIGHBOURS + 4), -1, np.int32), np.zeros(width, np.int32), 0
    for y in range(height):
        for x in range(width):
            if not kept[y, x]:
                continue
            up, down = labels[y, x] != labels[y, x + 1], labels[y + 1, x] != labels[y + 1, x + 1]
            left, right = labels[y, x] != labels[y + 1, x], labels[y, x + 1] != labels[y + 1, x + 1]
            on_frame = x == 0 or x == width - 1
            stays = (y == 0 and (up or on_frame)) or (y == height - 1 and (down or on_frame))
            corners[count, _X], corners[count, _Y] = x, y
            corners[count, _FREE] = up + down + left + right == 2 and not stays
            if left:
                _connect(corners, count, count - 1)
            if up and y:
                _connect(corners, count, above[x])
            above[x], count = count, count + 1
    return corners


@inline
def _connect(corners: np.ndarray, a: int, b: int) -> None:
    _replace(corners, a, -1, b)
    _replace(corners, b, -1, a)


@inline
def _replace(corners: np.ndarray, corner: int, old: int, new: int) -> None:
    column = _NEIGHBOURS
    while corners[corner, column] != old:
        column += 1
    corners[corner, column] = new


@jit
def _drop(corners: np.ndarray, kept: np.ndarray, limit: float) -> None:
    """Drop corners, the least first, until none cuts off a triangle whose doubled area is under `limit`."""
    free, below = np.flatnonzero(corners[:, _FREE]), min(1.5, limit)
    while True:
        left = 0
        for b in free:
            a, c = np.int64(corners[b, _NEIGHBOURS]), np.int64(corners[b, _NEIGHBOURS + 1])
            x, y = np.int64(corners[b, _X]), np.int64(corners[b, _Y])
            doubled = abs((corners[a, _X] - x) * (corners[c, _Y] - y) - (corners[a, _Y] - y) * (corners[c, _X] - x))
            if doubled < below and _can_drop(corners, kept, a, b, c):
                kept[y, x] = False
                _replace(corners, a, b, c)
                _replace(corners, c, b, a)
            else:
                free[left], left = b, left + 1
        if left == len(free) and below == limit:
            return
        free, below = free[:left], min(2 * below, limit)


@jit
def _can_drop(corners: np.ndarray, kept: np.ndarray, a: int, b: int, c: int) -> bool:
    """Whether no border joins a and c already, and their triangle with b holds no other corner, even on its sides."""
    for column in range(_NEIGHBOURS, _NEIGHBOURS + 4):
        if corners[a, column] == c:
            return False
    found = 0
    for y in range(
        min(corners[a, _Y], corners[b, _Y], corners[c, _Y]), max(corners[a, _Y], corners[b, _Y], corners[c, _Y]) + 1
    ):
        first, last = kept.shape[1], -1
        for p, q in ((a, b), (b, c), (c, a)):
            low, high = (p, q) if corners[p, _Y] <= corners[q, _Y] else (q, p)
            rise = corners[high, _Y] - corners[low, _Y]
            if rise and corners[low, _Y] <= y <= corners[high, _Y]:
                run = np.int64(corners[high, _X] - corners[low, _X]) * (y - corners[low, _Y])
                first, last = min(first, corners[low, _X] - -run // rise), max(last, corners[low, _X] + run // rise)
        for x in range(first, last + 1):
            found += kept[y, x]
    return found <= 3
