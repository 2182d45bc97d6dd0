"""The adjacency graph of a numbered layer, as two tables whose parts hold the same ranges of labels.

`sums` has a row of integer sums for each label. `edges` has a row for each pair that touches, in the part of the higher
label.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.results.manifest import Manifest, StoredFile
from pipeline.results.table import list_parts, read_part

SUMS, EDGES = "sums", "edges"


@dataclass(frozen=True)
class StoredGraph:
    """The files of a graph. Part i has the labels from `firsts[i]` up to `firsts[i + 1]`."""

    firsts: np.ndarray
    sum_parts: list[StoredFile]
    edge_parts: list[StoredFile]

    @classmethod
    def open(cls, folder: Path, files: Manifest, firsts: np.ndarray) -> "StoredGraph":
        """The graph in a folder."""
        return cls(firsts, list_parts(folder / SUMS, files), list_parts(folder / EDGES, files))

    @property
    def parts(self) -> int:
        return len(self.firsts) - 1

    def sums(self, part: int, names: Sequence[str]) -> list[np.ndarray]:
        """Some columns of a part's sums."""
        return list(read_part(self.sum_parts[part], names).values())

    def edges(self, part: int, names: Sequence[str]) -> list[np.ndarray]:
        """Some columns of a part's edges."""
        return list(read_part(self.edge_parts[part], names).values())
