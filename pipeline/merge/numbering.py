"""Number regions and add up their fragments, touching only the stretches of each array that are needed."""

from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from pipeline.algorithms.sums import SumLayout
from pipeline.base.geometry import Grid
from pipeline.base.jit import jit
from pipeline.merge.slabs import box_round


class Stored(Protocol):
    def map(self, name: str) -> np.ndarray: ...


class MergedRegions:
    """What `join` found."""

    def __init__(self, stored: Stored) -> None:
        self._members, self._roots = stored.map("members"), stored.map("roots")
        self._members_by_root, self._sorted_roots = stored.map("members_by_root"), stored.map("sorted_roots")
        self.edges, self.regions_before = stored.map("edges"), stored.map("regions_before")

    def regions_of(self, fragments: np.ndarray) -> np.ndarray:
        if not len(fragments):
            return fragments
        near = slice(*np.searchsorted(self._members, [fragments.min(), fragments.max() + 1]))
        members, roots = self._members[near], self._roots[near]
        if not len(members):
            return fragments
        places = np.minimum(np.searchsorted(members, fragments), len(members) - 1)
        return np.where(members[places] == fragments, roots[places], fragments)

    def members_of(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The members of the regions in a span, and those regions."""
        near = slice(*np.searchsorted(self._sorted_roots, [start, stop]))
        return self._members_by_root[near], self._sorted_roots[near]


def sum_slab(
    slab: int, chunks: Grid, layout: SumLayout, merged: MergedRegions, open_chunk: Callable[[int], Stored]
) -> tuple[np.ndarray, np.ndarray]:
    """A slab's regions in order, and their sums as (layout.width, regions)."""
    start, stop = merged.edges[slab : slab + 2].tolist()
    fragments, rows = [], []
    for chunk in chunks.overlapping(box_round(start, stop, chunks.shape)):
        stored = open_chunk(chunk)
        firsts = stored.map("firsts")
        inside = slice(*firsts.searchsorted((start, stop)).tolist())
        fragments.append(firsts[inside].copy())
        rows.append(stored.map("sums")[inside].copy())
    roots = [merged.regions_of(np.concatenate(fragments))]

    members, member_roots = merged.members_of(start, stop)
    members, member_roots = members[members >= stop], member_roots[members >= stop]
    for chunk, places in _groups(chunks.cells_of(members)):
        stored = open_chunk(chunk)
        roots.append(member_roots[places])
        rows.append(stored.map("sums")[np.searchsorted(stored.map("firsts"), members[places])])

    all_roots = np.concatenate(roots)
    order = np.argsort(all_roots, kind="stable")
    order = order[np.searchsorted(all_roots, start, sorter=order) :]  # the others are members of earlier slabs
    count = merged.regions_before[slab + 1] - merged.regions_before[slab]
    regions, sums = np.empty(count, np.int64), np.empty((layout.width, count), np.int64)
    _add_up(all_roots, np.concatenate(rows), order, layout.lowest_at, layout.highest_at, regions, sums)
    return regions, sums


def labels_of(fragments: np.ndarray, merged: MergedRegions, open_slab: Callable[[int], Stored]) -> np.ndarray:
    """The label of each of a chunk's fragments: its region's rank in a slab, after all regions of earlier slabs."""
    regions = merged.regions_of(fragments)
    labels = np.empty(len(fragments), np.int64)
    for slab, places in _groups(np.searchsorted(merged.edges, regions, "right") - 1):
        labels[places] = (
            merged.regions_before[slab] + 1 + np.searchsorted(open_slab(slab).map("regions"), regions[places])
        )
    return labels


def _groups(keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct key, with the places that hold it."""
    order = np.argsort(keys, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        if len(places):
            yield int(keys[places[0]]), places


@jit
def _add_up(
    roots: np.ndarray,
    rows: np.ndarray,
    order: np.ndarray,
    lowest_at: int,
    highest_at: int,
    regions: np.ndarray,
    sums: np.ndarray,
) -> None:
    at = -1
    for fragment in order:
        if at < 0 or regions[at] != roots[fragment]:
            at += 1
            regions[at] = roots[fragment]
            for column in range(len(sums)):
                sums[column, at] = rows[fragment, column]
            continue
        for column in range(lowest_at):
            sums[column, at] += rows[fragment, column]
        for column in range(lowest_at, highest_at):
            sums[column, at] = min(sums[column, at], rows[fragment, column])
        for column in range(highest_at, len(sums)):
            sums[column, at] = max(sums[column, at], rows[fragment, column])
