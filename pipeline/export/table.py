"""CSV: the rows of the region table, or the area of each cluster or class."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from pipeline.export.part import Part
from pipeline.geometry import Box
from pipeline.results.legend import pixel_lengths
from pipeline.results.spreadsheet import as_text

log = logging.getLogger(__name__)

_SPREADSHEET_ROWS = 2**20


def write(part: Part, path: Path) -> str:
    count = 0
    with path.open("wb") as file:
        for index, table in enumerate(_regions(part) if part.layer == "regions" else [_areas(part)]):
            plain = pa.table({name: _plain(table[name]) for name in table.column_names})
            pyarrow.csv.write_csv(plain, file, pyarrow.csv.WriteOptions(include_header=index == 0))
            count += len(table)
    if count >= _SPREADSHEET_ROWS:
        log.warning("a spreadsheet shows only the first %s rows: --roi exports a part", f"{_SPREADSHEET_ROWS:,}")
    return f"{count:,} rows"


def _regions(part: Part) -> Iterator[pa.Table]:
    for fragment in part.result.table.get_fragments():
        yield fragment.to_table(filter=part.row_filter)


def _areas(part: Part) -> pa.Table:
    if part.box == Box.of(part.image.shape):
        sizes = Counter({value: category.area for value, category in part.legend.items()})
    else:
        sizes = Counter()
        for _, _, strip in part.strips():
            sizes.update(dict(zip(*(found.tolist() for found in np.unique_counts(strip)), strict=True)))
    columns: dict[str, list] = {
        "label": list(part.legend),
        "name": [category.name for category in part.legend.values()],
        "size": [sizes[value] for value in part.legend],
    }
    lengths, unit = pixel_lengths(part.image)
    if lengths:
        measure = f"area_{unit}2" if part.image.ndim == 2 else f"volume_{unit}3"
        columns[measure] = [size * math.prod(lengths) for size in columns["size"]]
    return pa.table(columns)


def _plain(column: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    if pa.types.is_primitive(column.type):
        return column
    encoded = column.cast(pa.string()).combine_chunks().dictionary_encode()
    return pa.array(map(as_text, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)
