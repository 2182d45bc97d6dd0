"""The region table: a folder of Parquet parts, which pyarrow reads as one table in label order."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.files import atomic_path


def write_part(folder: Path, index: int, columns: Mapping[str, np.ndarray]) -> None:
    """Integers are stored as differences and floats as they are: a general compressor gains little, and slowly."""
    # From buffers, since `pa.array` would import pandas.
    arrays = [
        pa.Array.from_buffers(pa.from_numpy_dtype(column.dtype), len(column), [None, pa.py_buffer(column)])
        for column in map(np.ascontiguousarray, columns.values())
    ]
    integers = [name for name, column in columns.items() if column.dtype.kind in "iu"]
    with atomic_path(folder / f"part-{index:07}.parquet") as partial:
        pq.write_table(
            pa.Table.from_arrays(arrays, list(columns)),
            partial,
            compression="none",
            use_dictionary=False,
            column_encoding=dict.fromkeys(integers, "DELTA_BINARY_PACKED"),
            write_statistics=[name for name in integers if name.startswith(("label", "min_", "max_"))],
        )
