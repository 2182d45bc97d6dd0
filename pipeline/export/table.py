"""CSV: the rows of a numbered layer's table, or the area of each cluster or class."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from pipeline.base.geometry import Box
from pipeline.base.redaction import logger_for
from pipeline.export.cutout import Cutout
from pipeline.results.legend import as_text
from pipeline.sources.placement.geodesy import ground_of
from pipeline.sources.placement.units import real_unit

log = logger_for(__name__)

_SPREADSHEET_ROWS = 2**20
_COLUMNS = 4096  # of a strip that are counted at once


def write(cutout: Cutout, path: Path) -> str:
    """Write the rows, and return their count as text."""
    return write_csv(cutout.exported_rows() if cutout.layer.is_label_set else [_areas(cutout)], path)


def write_csv(tables: Iterable[pa.Table], path: Path) -> str:
    """Write some tables with the same columns as one, and return the count of rows as text."""
    count = 0
    with path.open("wb") as file:
        for index, table in enumerate(tables):
            plain = pa.table({name: _plain(table[name]) for name in table.column_names})
            pyarrow.csv.write_csv(plain, file, pyarrow.csv.WriteOptions(include_header=index == 0))
            count += len(table)
    if count >= _SPREADSHEET_ROWS:
        log.warning("a spreadsheet shows only the first %s rows: --roi exports a part", f"{_SPREADSHEET_ROWS:,}")
    return f"{count:,} rows"


def _areas(cutout: Cutout) -> pa.Table:
    values, ground = list(cutout.legend), ground_of(cutout.image)
    sizes = np.array([category.area for category in cutout.legend.values()], np.int64)
    steps = np.zeros_like(sizes)
    if ground or cutout.box != Box.of(cutout.image.shape):
        sizes[:] = 0
        for _, top, strip in cutout.strips():
            for left in range(0, strip.shape[1], _COLUMNS):
                places = np.searchsorted([0, *values], strip[:, left : left + _COLUMNS])
                sizes += np.bincount(places.reshape(-1), minlength=1 + len(values))[1:]
                if ground:
                    weights = ground.steps(Box.of(places.shape).shift(cutout.box.start).shift((0, top, left)))
                    steps += np.bincount(places.reshape(-1), weights.reshape(-1), 1 + len(values))[1:].astype(np.int64)
    columns = {"label": values, "name": [category.name for category in cutout.legend.values()], "size": sizes}
    unit = real_unit(cutout.image)
    return pa.table(columns | (unit.columns(sizes, steps * ground.step if ground else None) if unit else {}))


def _plain(column: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """A column whose text a spreadsheet will not take for a formula."""
    if pa.types.is_primitive(column.type):
        return column
    encoded = column.cast(pa.string()).combine_chunks().dictionary_encode()
    return pa.array(map(as_text, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)
