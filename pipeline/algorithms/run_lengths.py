"""Run-length encoding of a chunk's labels along x. It is small to copy from a device, and any box decodes quickly."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline.base.geometry import Box, ceil_div
from pipeline.base.jit import jit, trailing_zeros

WORD = 32  # pixels in a word of `starts`


@dataclass(frozen=True)
class RunLengths:
    """A run-length encoded array. Each row is cut into words of `WORD` pixels, and no run crosses a word's end."""

    starts: np.ndarray  # (z, y, word) of uint32: a set bit for each pixel that starts a run
    values: np.ndarray  # each run's value, in raster order

    @classmethod
    def encode(cls, labels: np.ndarray) -> "RunLengths":
        """Encode (z, y, x) of unsigned integers."""
        starts = np.zeros((*labels.shape[:2], ceil_div(labels.shape[2], WORD)), np.uint32)
        return cls(starts, _encode(labels, starts))

    @cached_property
    def first_runs(self) -> np.ndarray:
        """For each word, the number of its first run."""
        return _count_before(np.bitwise_count(self.starts).reshape(-1)).reshape(self.starts.shape)

    def lookup(self, table: np.ndarray) -> "RunLengths":
        """The same runs, with each value replaced by its entry in `table`."""
        return RunLengths(self.starts, table.take(self.values))

    def sizes(self, box: Box, count: int) -> np.ndarray:
        """For each value under `count`, its pixels within a box."""
        sizes = np.zeros(count, np.int64)
        _add_sizes(self.starts, self.first_runs, self.values, box.start, box.stop, sizes)
        return sizes

    def paint(self, box: Box, out: np.ndarray, at: Box) -> None:
        """Decode the values of `box` into the box `at` of `out`."""
        _paint(self.starts, self.first_runs, self.values, box.start, box.shape, out, at.start)

    def read(self, box: Box) -> np.ndarray:
        """Decode the values of `box` into a new array."""
        out = np.empty(box.shape, self.values.dtype)
        self.paint(box, out, Box.of(box.shape))
        return out


@dataclass(frozen=True)
class LabelledChunk:
    """A chunk's fragments with the final label of each."""

    box: Box
    runs: RunLengths  # of fragment numbers
    labels: np.ndarray  # indexed by fragment number; entry 0, for masked pixels, is 0

    @classmethod
    def encode(cls, labels: np.ndarray, box: Box) -> "LabelledChunk":
        """The labels of a box. A label may get more than one fragment number."""
        runs = RunLengths.encode(labels)
        numbers = np.empty(len(runs.values), np.uint32)
        return cls(box, RunLengths(runs.starts, numbers), _number(runs.values, numbers))


@jit
def _encode(labels: np.ndarray, starts: np.ndarray) -> np.ndarray:
    values = np.empty(labels.size, labels.dtype)
    count = 0
    for z in range(labels.shape[0]):
        for y in range(labels.shape[1]):
            previous = labels[z, y, 0]
            for x in range(labels.shape[2]):
                label = labels[z, y, x]
                new = int((label != previous) | (x % WORD == 0))
                starts[z, y, x // WORD] |= new << x % WORD
                values[count] = previous = label
                count += new
    return values[:count].copy()


@jit
def _number(values: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Number the values, through a small cache of those met lately. Returns the value of each number."""
    labels, recent, count = np.zeros(len(values) + 1, values.dtype), np.zeros(2**16, np.uint32), 0
    for run, value in enumerate(values):
        slot = np.uint16(value)
        if labels[recent[slot]] != value:
            count += 1
            recent[slot], labels[count] = count, value
        numbers[run] = recent[slot]
    return labels[: count + 1].copy()


@jit
def _count_before(counts: np.ndarray) -> np.ndarray:
    """The exclusive prefix sum. NumPy's `cumsum` would hold the GIL."""
    before, total = np.empty(len(counts), np.int32), 0
    for word in range(len(counts)):
        before[word] = total
        total += counts[word]
    return before


@jit
def _paint(
    starts: np.ndarray,
    first_runs: np.ndarray,
    values: np.ndarray,
    start: tuple,
    shape: tuple,
    out: np.ndarray,
    at: tuple,
) -> None:
    left, right = start[2], start[2] + shape[2]
    for z in range(shape[0]):
        for y in range(shape[1]):
            row = out[at[0] + z, at[1] + y]
            for word in range(left // WORD, (right + WORD - 1) // WORD):
                bits = np.int64(starts[start[0] + z, start[1] + y, word])
                run = np.int64(first_runs[start[0] + z, start[1] + y, word]) - 1
                x = word * WORD
                to = at[2] + x - left
                # Unsigned indices spare numba its test for negative ones, which would double the time.
                if left <= x and x + WORD <= right:
                    for bit in range(WORD):
                        run += bits >> bit & 1
                        row[np.uint64(to + bit)] = values[np.uint64(run)]
                else:
                    for bit in range(min(WORD, right - x)):
                        run += bits >> bit & 1
                        if x + bit >= left:
                            row[to + bit] = values[run]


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
