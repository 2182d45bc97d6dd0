"""Read the table of a numbered layer: as a dataset, or by label and a part at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.base.errors import DamagedError, UserError
from pipeline.results.layers import LAYERS
from pipeline.results.manifest import Manifest, StoredFile, damage_in
from pipeline.results.table import list_parts, read_part

if TYPE_CHECKING:
    import pyarrow.dataset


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

    def indexed(self) -> Self:
        """Itself, once it knows which part holds which labels. Copies that travel to tasks then know it too."""
        len(self)
        return self

    def take(self, labels: np.ndarray, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Columns for labels that are in ascending order."""
        labels, firsts = labels.astype(np.int64), self._firsts
        ends = np.searchsorted(labels, firsts)
        if ends[-1] < len(labels):
            raise UserError(f"{self._table} is damaged: it has no row for the label {labels[-1]}")
        out = {name: np.empty(len(labels), self.dtypes[name]) for name in names}

        def fill(index: int) -> None:
            here = slice(ends[index], ends[index + 1])
            for name, column in read_part(self.parts[index], names).items():
                out[name][here] = column[labels[here] - firsts[index]]

        list(self._each(fill, np.flatnonzero(np.diff(ends))))
        return out


class Tables(Mapping[str, "pyarrow.dataset.Dataset"]):
    """The tables of a result. `counts` has the number of rows of each."""

    def __init__(self, files: Manifest, counts: dict[str, int]) -> None:
        self._files, self._counts = files, counts

    def __iter__(self) -> Iterator[str]:
        return iter(self._counts)

    def __len__(self) -> int:
        return len(self._counts)

    def __contains__(self, name: object) -> bool:
        return name in self._counts

    def __getitem__(self, name: str) -> "pyarrow.dataset.Dataset":
        import pyarrow.dataset  # it is slow to import

        if name not in self:
            raise _NoTableError(f"{self._files.root} has no table {name}; it has {', '.join(self) or 'none'}")
        path = LAYERS[name].table_path(self._files.root)
        rows = Rows(path, files=self._files)
        if damage := damage_in(rows.parts):
            raise damage[0]
        if self._files.checksums is None and len(rows) != self._counts[name]:
            raise DamagedError(path, f"missing a part: it has {len(rows):,} of its {self._counts[name]:,} rows")
        return pyarrow.dataset.dataset([str(part.path) for part in rows.parts], format="parquet")


class _NoTableError(UserError, KeyError):
    __str__ = UserError.__str__


def _metadata(part: StoredFile) -> pq.FileMetaData:
    try:
        return pq.read_metadata(part.checked())
    except pa.ArrowException as error:
        raise DamagedError(part.path) from error
