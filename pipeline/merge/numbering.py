"""Put regions in raster order, and add up the sums of their fragments."""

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


def add_up(regions: np.ndarray, rows: Iterable[Rows], width: int, columns: Columns) -> np.ndarray:
    """The sums of some regions, as (column, region). `regions` are in order, and each of `rows` is named by one."""
    sums = np.zeros((width, len(regions)), np.int64)
    sums[columns[0] : columns[1]] = np.iinfo(np.int64).max
    for names, values in rows:
        _add_rows(regions.searchsorted(names), values, *columns, sums)
    return sums


def add_columns(places: np.ndarray, count: int, values: Sequence[np.ndarray], columns: Columns) -> np.ndarray:
    """As `add_up`, from whole columns of `values`. `places` has each row's place among the `count` regions."""
    sums = np.zeros((len(values), count), np.int64)
    sums[columns[0] : columns[1]] = np.iinfo(np.int64).max
    for number, column in enumerate(values):
        _add_column(places, column, number >= columns[0], number >= columns[1], sums[number])
    return sums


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
