"""A value for each label, stored across the pieces of a stage and read only where it is needed."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pipeline.algorithms.run_lengths import LabelledChunk
from pipeline.base.geometry import Box
from pipeline.base.pieces import Sections
from pipeline.stages.packing import OpenChunks
from pipeline.stages.runner import TaskContext

_BITS = 15  # a section has the labels that agree but for their last so many bits

Relabel = Callable[[TaskContext, np.ndarray], np.ndarray]  # gives the value of each label, and 0 for the label 0


def by_label(first: int, values: np.ndarray) -> Sections:
    """The values of the labels from `first` on, as a piece stores them for a `Lookup`."""
    keys = np.arange(first >> _BITS, (first + len(values) - 1 >> _BITS) + 1 if len(values) else 0)
    return Sections(keys, np.minimum((keys + 1 << _BITS) - first, len(values)), values)


@dataclass(frozen=True)
class Lookup:
    """The array `name` of the pieces under `key`. Piece i has the labels from `firsts[i]` up to `firsts[i + 1]`."""

    key: str
    name: str
    dtype: str
    firsts: np.ndarray

    def take(self, context: TaskContext, labels: np.ndarray) -> np.ndarray:
        """The value of each label, and 0 for the label 0."""
        sections = (labels >> _BITS).astype(np.intp)
        needed = np.bincount(sections.reshape(-1)) > 0
        table, rows = np.zeros(np.count_nonzero(needed) << _BITS, self.dtype), np.cumsum(needed) - 1
        for first, stop in np.flatnonzero(np.diff(needed, prepend=False, append=False)).reshape(-1, 2).tolist():
            start, into = first << _BITS, table[rows[first] << _BITS :]
            lowest, highest = self.firsts.searchsorted([start, (stop << _BITS) - 1], "right").tolist()
            for index in range(max(lowest - 1, 0), min(highest, len(self.firsts) - 1)):
                (values,) = context.scratch.open(self.key, index).rows(self.name, first, stop)
                into[max(int(self.firsts[index]) - start, 0) :][: len(values)] = values
        return table.take(rows.take(sections) << _BITS | (labels & 2**_BITS - 1).astype(np.intp))


def read_relabelled(
    context: TaskContext, block: Box, open_chunks: OpenChunks, relabel: Relabel, dtype: str
) -> list[LabelledChunk]:
    """The chunks of a numbered layer that meet a block, with each label's value in place of the label."""
    chunks = open_chunks(context, block)
    return [dataclasses.replace(each, labels=relabel(context, each.labels).astype(dtype)) for each in chunks]
