"""Read the numbers of the region table by label, a part at a time."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.base.errors import UserError
from pipeline.results.table import list_parts, read_part


class Rows:
    def __init__(self, table: Path, each: Callable[..., Any] = map) -> None:
        """`each` may be a thread pool's map."""
        self.parts = list_parts(table)
        if not self.parts:
            raise UserError(f"{table} is missing")
        self._each = each

    @cached_property
    def dtypes(self) -> dict[str, np.dtype]:
        """The columns that hold numbers."""
        fields = pq.read_schema(self.parts[0])  # `to_pandas_dtype` would import pandas; the names are NumPy's too
        return {field.name: np.dtype(str(field.type)) for field in fields if pa.types.is_primitive(field.type)}

    @cached_property
    def _firsts(self) -> np.ndarray:
        return np.cumsum([1, *self._each(lambda part: pq.read_metadata(part).num_rows, self.parts)])

    def take(self, labels: np.ndarray, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Columns for labels that are in ascending order."""
        labels, firsts = labels.astype(np.int64), self._firsts
        ends = np.searchsorted(labels, firsts)
        if ends[-1] < len(labels):
            raise UserError(f"{self.parts[0].parent} is damaged: it has no row for region {labels[-1]}")
        out = {name: np.empty(len(labels), self.dtypes[name]) for name in names}

        def fill(index: int) -> None:
            here = slice(ends[index], ends[index + 1])
            for name, column in read_part(self.parts[index], names).items():
                out[name][here] = column[labels[here] - firsts[index]]

        list(self._each(fill, np.flatnonzero(np.diff(ends))))
        return out
