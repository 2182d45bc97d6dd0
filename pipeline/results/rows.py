"""Read the numbers of the region table by label, a part at a time."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.base.errors import DamagedError, UserError
from pipeline.results.manifest import Manifest, StoredFile
from pipeline.results.table import list_parts, read_part


class Rows:
    """A table whose labels are 1..N. `each` may be a thread pool's map. With `files`, each part is checked."""

    def __init__(self, table: Path, each: Callable[..., Any] = map, files: Manifest | None = None) -> None:
        self._table, self._each, self.parts = table, each, list_parts(table, files)

    def __len__(self) -> int:
        return int(self._firsts[-1]) - 1

    @cached_property
    def dtypes(self) -> dict[str, np.dtype]:
        """The columns that hold numbers."""
        fields = _metadata(self.parts[0]).schema.to_arrow_schema()
        # Arrow's names of these types are NumPy's too, and `to_pandas_dtype` would import pandas.
        return {field.name: np.dtype(str(field.type)) for field in fields if pa.types.is_primitive(field.type)}

    @cached_property
    def _firsts(self) -> np.ndarray:
        return np.cumsum([1, *self._each(lambda part: _metadata(part).num_rows, self.parts)])

    def take(self, labels: np.ndarray, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Columns for labels that are in ascending order."""
        labels, firsts = labels.astype(np.int64), self._firsts
        ends = np.searchsorted(labels, firsts)
        if ends[-1] < len(labels):
            raise UserError(f"{self._table} is damaged: it has no row for region {labels[-1]}")
        out = {name: np.empty(len(labels), self.dtypes[name]) for name in names}

        def fill(index: int) -> None:
            here = slice(ends[index], ends[index + 1])
            for name, column in read_part(self.parts[index], names).items():
                out[name][here] = column[labels[here] - firsts[index]]

        list(self._each(fill, np.flatnonzero(np.diff(ends))))
        return out


def _metadata(part: StoredFile) -> pq.FileMetaData:
    try:
        return pq.read_metadata(part.checked())
    except pa.ArrowException as error:
        raise DamagedError(part.path) from error
