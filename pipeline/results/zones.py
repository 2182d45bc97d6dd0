"""zones.csv, from the integer sums of each zone."""

import csv
import io
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.algorithms.sums import MEASURED_WIDTH, measured_mean_and_std
from pipeline.results.layers import INSTANCES
from pipeline.results.legend import with_channel_name
from pipeline.results.spreadsheet import as_text
from pipeline.sources.info import ImageInfo
from pipeline.sources.units import real_unit

PIXELS, CENTROIDS, CHANNELS_AT = range(3)  # columns of the sums; each channel then has `MEASURED_WIDTH`


class ZoneRow(NamedTuple):
    """A row that every zone has: a class, a cluster, or all instances."""

    layer: str
    value: int
    name: str


def zones_csv(
    names: Sequence[str],
    numbers: Sequence[int],
    rows: Sequence[ZoneRow],
    sums: np.ndarray,
    grids: Sequence[float],
    image: ImageInfo,
) -> bytes:
    """The file's content. `sums` is (zone, row, column), where the first row is for all of a zone's unmasked pixels."""
    wholes, own = sums[:, :1, :CHANNELS_AT].repeat(len(rows), axis=1), sums[:, 1:]
    wholes, own = (each.reshape(-1, each.shape[2]).T for each in (wholes, own))
    columns: dict[str, Any] = {
        "zone": [as_text(name) for name in names for _ in rows],
        "layer": [row.layer for row in rows] * len(names),
        "name": [as_text(row.name) for row in rows] * len(names),
        "pixels": own[PIXELS],
        "fraction": _ratio(own[PIXELS], wholes[PIXELS]),
    }
    if unit := real_unit(image):
        columns[unit.column] = own[PIXELS] * unit.pixel
        columns |= {"area_ha": own[PIXELS] * unit.hectares} if unit.hectares else {}
    if rows[-1].layer == INSTANCES.name:
        is_total = np.array(columns["layer"]) == INSTANCES.name
        columns["count"] = np.where(is_total, wholes[CENTROIDS], None)
        if len(rows) > 1:
            columns["instances"] = np.where(is_total, None, own[CENTROIDS])
            columns["instance_fraction"] = np.where(is_total, np.nan, _ratio(own[CENTROIDS], wholes[CENTROIDS]))
    for c, grid in enumerate(grids):
        channel = own[CHANNELS_AT + c * MEASURED_WIDTH :][:MEASURED_WIDTH]
        columns[with_channel_name(f"mean_{c}", image)] = measured_mean_and_std(channel, grid)[0]
    columns |= {"zone_pixels": wholes[PIXELS], "zone_number": np.repeat(numbers, len(rows))}

    text = io.StringIO()
    cells = (column if isinstance(column, list) else map(_cell, column.tolist()) for column in columns.values())
    csv.writer(text).writerows([columns, *zip(*cells, strict=True)])
    return text.getvalue().encode(errors="backslashreplace")


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole, whole, np.nan)


def _cell(value: float | None) -> float | None:
    return None if value is None or math.isnan(value) else value
