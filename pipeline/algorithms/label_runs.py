"""Run-length encode an array of labels, and count pixels from run lengths without painting them."""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from pipeline.algorithms.run_lengths import WORD, LabelledChunk, RunLengths
from pipeline.base.geometry import Box, ceil_div
from pipeline.base.jit import jit


def encode(labels: np.ndarray, box: Box) -> LabelledChunk:
    """The labels of a box as a chunk in which each run is a fragment of its own."""
    starts = np.zeros((*box.shape[:2], ceil_div(box.shape[2], WORD)), np.uint32)
    of_runs = _encode(labels, starts)
    return LabelledChunk(box, RunLengths(starts, np.arange(1, len(of_runs), dtype=np.uint32)), of_runs)


@jit
def _encode(labels: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Returns each run's label, after a 0."""
    found, count = np.empty(labels.size + 2, labels.dtype), 1
    found[0] = 0
    for z in range(labels.shape[0]):
        for y in range(labels.shape[1]):
            row, previous = labels[z, y], labels[z, y, 0]
            for x in range(len(row)):
                new = int((row[x] != previous) | (x % WORD == 0))
                starts[z, y, x // WORD] |= new << x % WORD
                found[count] = previous = row[x]
                count += new
    return found[:count].copy()


def sizes_within(runs: RunLengths, box: Box, values: int) -> np.ndarray:
    """For each value under `values`, its pixels within a box."""
    sizes = np.zeros(values, np.int64)
    _add_sizes(runs.starts, runs.first_runs, runs.values, box.start, box.stop, sizes)
    return sizes


@jit
def _add_sizes(
    starts: np.ndarray, first_runs: np.ndarray, values: np.ndarray, start: tuple, stop: tuple, sizes: np.ndarray
) -> None:
    for z in range(start[0], stop[0]):
        for y in range(start[1], stop[1]):
            for word in range(start[2] // WORD, (stop[2] + WORD - 1) // WORD):
                run, left, ends = np.uint64(first_runs[z, y, word]), word * WORD, np.int64(starts[z, y, word]) >> 1
                ends |= 1 << WORD - 1
                while ends:
                    right = word * WORD + trailing_zeros(ends) + 1
                    sizes[values[run]] += max(min(right, stop[2]) - max(left, start[2]), 0)
                    run, left, ends = run + np.uint64(1), right, ends & ends - 1
