"""CSV: the rows of a numbered layer's table, or the area of each cluster or class."""

import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from pipeline.base.geometry import Box
from pipeline.export.cutout import Cutout
from pipeline.results.spreadsheet import as_text
from pipeline.sources.units import real_unit

log = logging.getLogger(__name__)

_SPREADSHEET_ROWS = 2**20


def write(cutout: Cutout, path: Path) -> str:
    """Write the rows, and return their count as text."""
    count = 0
    with path.open("wb") as file:
        for index, table in enumerate(_rows(cutout) if cutout.layer.numbered else [_areas(cutout)]):
            plain = pa.table({name: _plain(table[name]) for name in table.column_names})
            pyarrow.csv.write_csv(plain, file, pyarrow.csv.WriteOptions(include_header=index == 0))
            count += len(table)
    if count >= _SPREADSHEET_ROWS:
        log.warning("a spreadsheet shows only the first %s rows: --roi exports a part", f"{_SPREADSHEET_ROWS:,}")
    return f"{count:,} rows"


def _rows(cutout: Cutout) -> Iterator[pa.Table]:
    for part in cutout.result.tables[cutout.layer.name].get_fragments():
        table = part.to_table(filter=cutout.row_filter)
        yield table.rename_columns(list(map(cutout.heading, table.column_names)))


def _areas(cutout: Cutout) -> pa.Table:
    if cutout.box == Box.of(cutout.image.shape):
        sizes = Counter({value: category.area for value, category in cutout.legend.items()})
    else:
        sizes = Counter()
        for _, _, strip in cutout.strips():
            sizes.update(dict(zip(*(found.tolist() for found in np.unique_counts(strip)), strict=True)))
    columns: dict[str, list] = {
        "label": list(cutout.legend),
        "name": [category.name for category in cutout.legend.values()],
        "size": [sizes[value] for value in cutout.legend],
    }
    if unit := real_unit(cutout.image):
        columns[unit.column] = [size * unit.pixel for size in columns["size"]]
        if unit.hectares:
            columns["area_ha"] = [size * unit.hectares for size in columns["size"]]
    return pa.table(columns)


def _plain(column: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """A column whose text a spreadsheet will not take for a formula."""
    if pa.types.is_primitive(column.type):
        return column
    encoded = column.cast(pa.string()).combine_chunks().dictionary_encode()
    return pa.array(map(as_text, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)
