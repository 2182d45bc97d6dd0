"""The region table: a folder of Parquet parts, which pyarrow reads as one table in label order."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.base.errors import UserError
from pipeline.base.files import atomic_path

_ASSIGNED = ("cluster", "class", "class_name")


def write_part(folder: Path, index: int, columns: Mapping[str, np.ndarray]) -> None:
    write_columns(folder / f"part-{index:07}.parquet", columns)


def write_columns(path: Path, columns: Mapping[str, np.ndarray | pa.Array]) -> None:
    """Integers are stored as differences and floats as they are: a general compressor gains little, and slowly."""
    table = pa.Table.from_arrays(list(map(_as_arrow, columns.values())), list(columns))
    integers = [field.name for field in table.schema if pa.types.is_integer(field.type)]
    with atomic_path(path) as partial:
        pq.write_table(
            table,
            partial,
            compression="none",
            use_dictionary=["class_name"],
            column_encoding=dict.fromkeys(integers, "DELTA_BINARY_PACKED"),
            write_statistics=[name for name in integers if name.startswith(("label", "min_", "max_"))],
        )


def names_column(names: Sequence[str], places: np.ndarray) -> pa.Array:
    return pa.array(names, pa.string()).take(_as_arrow(places))


def list_parts(folder: Path) -> list[Path]:
    return sorted(folder.glob("part-*.parquet"))


def read_part(path: Path, columns: Sequence[str] | None = None) -> dict[str, np.ndarray]:
    """Some columns of a part, or all that mean shift gave it."""
    try:
        with pq.ParquetFile(path, memory_map=True) as file:
            table = file.read(
                columns or [name for name in file.schema.names if name not in _ASSIGNED], use_threads=False
            )
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"cannot read {path}: {error}") from error
    # `to_numpy` would import pandas.
    arrays = (
        column.chunk(0) if column.num_chunks == 1 else pa.concat_arrays(column.chunks) for column in table.columns
    )
    return dict(zip(table.column_names, map(np.from_dlpack, arrays), strict=True))


def _as_arrow(column: np.ndarray | pa.Array) -> pa.Array:
    """From its buffer, since `pa.array` would import pandas."""
    if not isinstance(column, np.ndarray):
        return column
    buffers = [None, pa.py_buffer(np.ascontiguousarray(column))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(column.dtype), len(column), buffers)
