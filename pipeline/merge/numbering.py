"""Number regions and add up their parts, touching only the stretches of each array that are needed."""

from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from pipeline.algorithms.sums import SumLayout
from pipeline.compiled import jit
from pipeline.geometry import Grid
from pipeline.merge.bands import box_round


class Stored(Protocol):
    def map(self, name: str) -> np.ndarray: ...


class Joined:
    """What `join` found."""

    def __init__(self, stored: Stored) -> None:
        self._guests, self._homes = stored.map("guests"), stored.map("homes")
        self._guests_by_home, self._sorted_homes = stored.map("guests_by_home"), stored.map("sorted_homes")
        self.edges, self.regions_before = stored.map("edges"), stored.map("regions_before")

    def regions_of(self, parts: np.ndarray) -> np.ndarray:
        if not len(parts):
            return parts
        near = slice(*np.searchsorted(self._guests, [parts.min(), parts.max() + 1]))
        guests, homes = self._guests[near], self._homes[near]
        if not len(guests):
            return parts
        places = np.minimum(np.searchsorted(guests, parts), len(guests) - 1)
        return np.where(guests[places] == parts, homes[places], parts)

    def guests_of(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The guests of the regions in a span, and those regions."""
        near = slice(*np.searchsorted(self._sorted_homes, [start, stop]))
        return self._guests_by_home[near], self._sorted_homes[near]


def sum_band(
    band: int, chunks: Grid, layout: SumLayout, joined: Joined, open_chunk: Callable[[int], Stored]
) -> tuple[np.ndarray, np.ndarray]:
    """A band's regions in order, and their sums as (layout.width, regions)."""
    start, stop = joined.edges[band : band + 2].tolist()
    parts, rows = [], []
    for chunk in chunks.overlapping(box_round(start, stop, chunks.shape)):
        stored = open_chunk(chunk)
        firsts = stored.map("firsts")
        inside = slice(*firsts.searchsorted((start, stop)).tolist())
        parts.append(firsts[inside].copy())
        rows.append(stored.map("sums")[inside].copy())
    homes = [joined.regions_of(np.concatenate(parts))]

    guests, guest_homes = joined.guests_of(start, stop)
    guests, guest_homes = guests[guests >= stop], guest_homes[guests >= stop]
    for chunk, members in _groups(chunks.cells_of(guests)):
        stored = open_chunk(chunk)
        homes.append(guest_homes[members])
        rows.append(stored.map("sums")[np.searchsorted(stored.map("firsts"), guests[members])])

    all_homes = np.concatenate(homes)
    order = np.argsort(all_homes, kind="stable")
    order = order[np.searchsorted(all_homes, start, sorter=order) :]  # the others are guests of earlier bands
    count = joined.regions_before[band + 1] - joined.regions_before[band]
    regions, sums = np.empty(count, np.int64), np.empty((layout.width, count), np.int64)
    _add_up(all_homes, np.concatenate(rows), order, layout.lowest_at, layout.highest_at, regions, sums)
    return regions, sums


def labels_of(parts: np.ndarray, joined: Joined, open_band: Callable[[int], Stored]) -> np.ndarray:
    """The label of each of a chunk's parts: its region's rank in a band, after all regions of earlier bands."""
    regions = joined.regions_of(parts)
    labels = np.empty(len(parts), np.int64)
    for band, members in _groups(np.searchsorted(joined.edges, regions, "right") - 1):
        labels[members] = (
            joined.regions_before[band] + 1 + np.searchsorted(open_band(band).map("regions"), regions[members])
        )
    return labels


def _groups(keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct key, with the places that hold it."""
    order = np.argsort(keys, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        if len(members):
            yield int(keys[members[0]]), members


@jit
def _add_up(
    homes: np.ndarray,
    rows: np.ndarray,
    order: np.ndarray,
    lowest_at: int,
    highest_at: int,
    regions: np.ndarray,
    sums: np.ndarray,
) -> None:
    at = -1
    for part in order:
        if at < 0 or regions[at] != homes[part]:
            at += 1
            regions[at] = homes[part]
            for column in range(len(sums)):
                sums[column, at] = rows[part, column]
            continue
        for column in range(lowest_at):
            sums[column, at] += rows[part, column]
        for column in range(lowest_at, highest_at):
            sums[column, at] = min(sums[column, at], rows[part, column])
        for column in range(highest_at, len(sums)):
            sums[column, at] = max(sums[column, at], rows[part, column])
