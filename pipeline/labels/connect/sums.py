"""Put labels in raster order, and add up the sums of their fragments."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from pipeline.base.jit import jit

Rows = Sequence[np.ndarray]  # two arrays: the names of some fragments or regions, and their sums as (row, column)
Columns = tuple[int, int]  # where a row's lowest values start, and its highest; the columns before them are added


def groups(keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct key, with the places that hold it."""
    order = np.argsort(keys, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        if len(places):
            yield int(keys[places[0]]), places


class Roots:
    """The roots of a slab with their sums, collected chunk by chunk."""

    def __init__(self, count: int, width: int) -> None:
        self.names, self._rows, self._filled = np.empty(count, np.int64), np.empty((count, width), np.int64), 0

    def add(self, firsts: np.ndarray, sums: np.ndarray, members: np.ndarray) -> int:
        """Add those fragments that are not among `members`. Both are in order. Returns the count of roots so far."""
        self._filled = _copy_roots(firsts, sums, members, self.names, self._rows, self._filled)
        return self._filled

    def in_order(self, more: Iterable[Rows], columns: Columns) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The order that sorts the roots; in that order their sums, (column, region), and which got some of `more`."""
        assert self._filled == len(self.names)
        order = np.argsort(self.names, kind="stable")
        regions, sums = self.names[order], _transposed(self._rows, order)
        del self._rows
        added = np.zeros(len(order), bool)
        for names, values in more:
            places = regions.searchsorted(names)
            _add_rows(places, values, *columns, sums)
            added[places] = True
        return order, sums, added


def add_up(regions: np.ndarray, rows: Iterable[Rows], width: int, columns: Columns) -> np.ndarray:
    """The sums of some regions, as (column, region). `regions` are in order, and each of `rows` is named by one."""
    sums = np.zeros((width, len(regions)), np.int64)
    sums[columns[0] : columns[1]] = np.iinfo(np.int64).max
    add_rows(sums, regions, rows, columns)
    return sums


def add_rows(sums: np.ndarray, regions: np.ndarray, rows: Iterable[Rows], columns: Columns) -> None:
    """Add more rows to the sums that `add_up` gives."""
    is_range = len(regions) and regions[-1] - regions[0] == len(regions) - 1
    for names, values in rows:
        _add_rows(names - regions[0] if is_range else regions.searchsorted(names), values, *columns, sums)


def distinct(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `np.unique` with its inverse, but quicker where most labels lie close below the highest."""
    lowest = max(int(labels.max(initial=0)) - 2 * len(labels), 0)
    places = labels - lowest
    far = np.flatnonzero(places < 0)
    places[far] = places.max(initial=0)
    present = np.zeros(2 * len(labels) + 1, bool)
    present[places] = True
    earlier, far_places = np.unique(labels[far], return_inverse=True)
    near = np.flatnonzero(present)
    ranks = np.empty(len(present), np.intp)
    ranks[near] = np.arange(len(earlier), len(earlier) + len(near))
    places = ranks.take(places)
    places[far] = far_places
    return np.append(earlier, near + lowest), places


def add_columns(places: np.ndarray, count: int, values: Sequence[np.ndarray], columns: Columns) -> np.ndarray:
    """As `add_up`, from whole columns of `values`. `places` has each row's place among the `count` regions."""
    sums = np.zeros((len(values), count), np.int64)
    sums[columns[0] : columns[1]] = np.iinfo(np.int64).max
    for number, column in enumerate(values):
        _add_column(places, column, number >= columns[0], number >= columns[1], sums[number])
    return sums


@jit
def magnitudes(sums: np.ndarray) -> np.ndarray:
    """For each column of (column, region), a number with as many bits as its largest sum needs besides a sign."""
    found = np.zeros(len(sums), np.int64)
    for column in range(len(sums)):
        bits = 0
        for value in sums[column]:
            bits |= value ^ value >> 63
        found[column] = bits
    return found


def narrowed(sums: np.ndarray, columns: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Copy some columns of (column, region) to a type that holds them."""
    out = np.empty((len(columns), sums.shape[1]), dtype)
    for row, column in zip(out, columns, strict=True):
        row[:] = sums[column]
    return out


@jit
def take_columns(stored: np.ndarray, places: np.ndarray, columns: np.ndarray, out: np.ndarray) -> None:
    """Copy the regions at some places of what `narrowed` gave into those columns of `out`."""
    for row in range(len(stored)):
        source, target = stored[row], out[columns[row]]
        for at in range(len(places)):
            target[at] = source[np.uint64(places[at])]


@jit
def _copy_roots(
    firsts: np.ndarray, sums: np.ndarray, members: np.ndarray, names: np.ndarray, rows: np.ndarray, filled: int
) -> int:
    member = 0
    for fragment in range(len(firsts)):
        while member < len(members) and members[member] < firsts[fragment]:
            member += 1
        if member == len(members) or members[member] != firsts[fragment]:
            if filled < len(names):
                names[filled] = firsts[fragment]
                for column in range(sums.shape[1]):
                    rows[filled, column] = sums[fragment, column]
            filled += 1
    return filled


@jit
def _transposed(rows: np.ndarray, order: np.ndarray) -> np.ndarray:
    columns = np.empty((rows.shape[1], len(order)), np.int64)
    for start in range(0, len(order), 128):  # so many rows stay in the cache
        for column in range(rows.shape[1]):
            for at in range(start, min(start + 128, len(order))):
                columns[column, np.uint64(at)] = rows[np.uint64(order[np.uint64(at)]), column]
    return columns


@jit
def _add_column(places: np.ndarray, values: np.ndarray, is_bound: bool, is_highest: bool, sums: np.ndarray) -> None:
    for row in range(len(places)):
        at = np.uint64(places[row])
        if is_bound:
            sums[at] = max(sums[at], values[row]) if is_highest else min(sums[at], values[row])
        else:
            sums[at] += values[row]


@jit
def _add_rows(places: np.ndarray, rows: np.ndarray, lowest_at: int, highest_at: int, sums: np.ndarray) -> None:
    for row in range(len(places)):
        at = np.uint64(places[row])
        for column in range(lowest_at):
            sums[column, at] += rows[row, column]
        for column in range(lowest_at, highest_at):
            sums[column, at] = min(sums[column, at], rows[row, column])
        for column in range(highest_at, len(sums)):
            sums[column, at] = max(sums[column, at], rows[row, column])
