"""The table of a numbered layer, read by label."""

from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.base.errors import DamagedError
from pipeline.results.layers import LAYERS
from pipeline.results.result import Result
from pipeline.results.table import list_parts, read_part
from pipeline.viewer.cache import READ


class Table:
    """A table that checks only the parts that it reads, so that the first click is quick whatever its size."""

    def __init__(self, result: Result, name: str) -> None:
        self._folder, self._key = LAYERS[name].table_path(result.path), object()
        self._parts, self._count = list_parts(self._folder, result.files), getattr(result.record, name)

    @cached_property
    def _firsts(self) -> np.ndarray:
        """The first label of each part, and one past the last label."""
        try:
            firsts = np.cumsum([1, *(pq.read_metadata(part.path).num_rows for part in self._parts)])
        except (OSError, pa.ArrowException) as error:
            raise DamagedError(self._folder, "damaged, or a part of it is missing") from error
        if firsts[-1] != self._count + 1:
            raise DamagedError(self._folder, "damaged, or a part of it is missing")
        return firsts

    def row(self, label: int) -> dict[str, float | str]:
        """All columns of one label."""
        part = int(self._firsts.searchsorted(label, "right")) - 1
        with pq.ParquetFile(self._parts[part].checked()) as file:
            return file.read(use_threads=False).slice(label - self._firsts[part], 1).to_pylist()[0]

    def parts_from(self, label: int) -> Iterator[dict[str, np.ndarray]]:
        """The columns of the part that holds a label, and then of each later part."""
        return map(read_part, self._parts[int(self._firsts.searchsorted(label, "right")) - 1 :])

    def look_up(self, labels: np.ndarray, names: list[str]) -> np.ndarray:
        """Some columns for an array of labels, as float32 along a last axis. They are 0 for the label 0."""
        flat = labels.reshape(-1).astype(np.int64)
        parts, values = self._firsts.searchsorted(flat, "right") - 1, np.zeros((len(flat), len(names)), np.float32)
        for part in np.flatnonzero(np.bincount(parts + 1)[1:]).tolist():
            here = np.flatnonzero(parts == part)
            for at, name in enumerate(names):
                column = READ.get((self._key, part, name), partial(self._column, part, name))
                values[here, at] = column[flat[here] - self._firsts[part]]
        return values.reshape(*labels.shape, len(names))

    def _column(self, part: int, name: str) -> np.ndarray:
        return read_part(self._parts[part], [name])[name].astype(np.float32)
