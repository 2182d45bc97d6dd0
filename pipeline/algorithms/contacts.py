"""The contacts of a chunk: which of its fragments touch, and across how many pixel faces along each axis."""

import numpy as np

from pipeline.algorithms.run_lengths import WORD, RunLengths
from pipeline.base.jit import bit_count, inline, jit, trailing_zeros

_SEARCHED = 16  # entries of a fragment's list; a neighbour that lies further back gets a new one


def contacts(runs: RunLengths, width: int, fragments: int, ndim: int, axes: int) -> np.ndarray:
    """Rows of uint32: a lower and a higher fragment number, and their faces along each of the `ndim` axes.

    They are in the order of the higher number, and a few pairs may come twice. The chunk is `width` pixels wide.
    Fragments touch along the last `axes` axes; along another, each touches the number 0, as at the mask.
    """
    room = ndim**2 * fragments + 1024
    while True:
        heads, entries = np.zeros(fragments + 1, np.uint32), np.empty((room, 5), np.uint32)
        used = _walk(runs.starts, runs.first_runs, runs.values, width, axes < 3, heads, entries)
        if used < room:
            return _list(heads, entries[:used], ndim)
        room *= 4


@inline
def _count(heads: np.ndarray, entries: np.ndarray, used: int, a: int, b: int, axis: int, faces: int) -> int:
    """Add faces to an entry in the list of the higher of two fragments. Returns the entries in use.

    An entry is the lower fragment, the next entry, and the faces along z, y and x. With no room, the last is reused.
    """
    low, high = min(a, b), max(a, b)
    at, left = heads[high], _SEARCHED
    while at and left and entries[at, 0] != low:
        at, left = entries[at, 1], left - 1
    if at == 0 or left == 0:
        at = np.uint32(min(used, len(entries) - 1))
        entries[at, 0], entries[at, 1], entries[at, 2], entries[at, 3], entries[at, 4] = low, heads[high], 0, 0, 0
        heads[high] = at
        used += 1
    entries[at, 2 + axis] += faces
    return used


@jit
def _walk(
    starts: np.ndarray,
    first_runs: np.ndarray,
    values: np.ndarray,
    width: int,
    apart: bool,
    heads: np.ndarray,
    entries: np.ndarray,
) -> int:
    """Count the faces between runs of different values. With `apart`, planes face 0. Returns the entries needed.

    A row's pairs are first listed without a branch, which the processor could not predict.
    """
    used, words, one = 1, starts.shape[2], np.uint64(1)
    pairs = np.empty((2 * width + 2, 3), np.uint32)
    for z in range(starts.shape[0]):
        for y in range(starts.shape[1]):
            for axis in range(3):
                count = np.uint64(0)
                if axis == 2:
                    last = first_runs[z, y, words - 1] + bit_count(starts[z, y, words - 1])
                    for run in range(np.uint64(first_runs[z, y, 0] + 1), np.uint64(last)):
                        pairs[count, 0], pairs[count, 1], pairs[count, 2] = values[run], values[run - one], 1
                        count += np.uint64(values[run] != values[run - one])
                elif (y if axis else z) > 0:
                    other_z, other_y = (z, y - 1) if axis else (z - 1, y)
                    a, b = np.uint64(first_runs[z, y, 0]), np.uint64(first_runs[other_z, other_y, 0])
                    for word in range(words):
                        end = 1 << min(WORD, width - word * WORD)
                        a_ends, b_ends = starts[z, y, word] & ~1 | end, starts[other_z, other_y, word] & ~1 | end
                        left, ends = 0, a_ends | b_ends
                        while ends:
                            right, other = trailing_zeros(ends), values[b]
                            if apart and axis == 0:
                                pairs[count, 0], pairs[count, 1], pairs[count, 2] = other, 0, right - left
                                count, other = count + np.uint64(other != 0), np.uint32(0)
                            pairs[count, 0], pairs[count, 1], pairs[count, 2] = values[a], other, right - left
                            count += np.uint64(values[a] != other)
                            a, b = a + np.uint64(a_ends >> right & 1), b + np.uint64(b_ends >> right & 1)
                            left, ends = right, ends & ends - 1
                for pair in range(count):
                    used = _count(heads, entries, used, pairs[pair, 0], pairs[pair, 1], axis, pairs[pair, 2])
            if used >= len(entries):
                return used
    return used


@jit
def _list(heads: np.ndarray, entries: np.ndarray, ndim: int) -> np.ndarray:
    rows, count = np.empty((len(entries) - 1, 2 + ndim), np.uint32), 0
    for high in range(len(heads)):
        at = heads[high]
        while at:
            rows[count, 0], rows[count, 1] = entries[at, 0], high
            for axis in range(ndim):
                rows[count, 2 + axis] = entries[at, 5 - ndim + axis]
            count, at = count + 1, entries[at, 1]
    return rows
