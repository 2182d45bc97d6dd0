"""GeoJSON as QuPath reads it. A georeferenced result is in its map coordinates, and names their system."""

import gzip
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from pipeline.base.errors import UserError
from pipeline.export.cutout import Cutout
from pipeline.export.outlines import Outlines, named_by, trace_outlines
from pipeline.results.legend import legend

MOST_FEATURES = 1_000_000

_encode = json.JSONEncoder(separators=(",", ":")).encode


def write(cutout: Cutout, path: Path) -> str:
    """Write the outlines, and return their count as text."""
    if cutout.layer.numbered:
        _check_count(cutout, cutout.result.tables[cutout.layer.name].count_rows(filter=cutout.row_filter))
    head: dict[str, Any] = {"type": "FeatureCollection"}
    if crs := cutout.image.crs:
        head["crs"] = {"type": "name", "properties": {"name": re.sub("^EPSG:", "urn:ogc:def:crs:EPSG::", crs)}}
    elif cutout.image.transform:
        head["crs"] = None  # map coordinates in no known system; without this member, they would be read as pixels
    count = 0
    with gzip.open(path, "wb", 3) if path.suffix.lower() == ".gz" else path.open("wb") as file:
        file.write(f'{_encode(head)[:-1]},"features":[\n'.encode())
        for outlines in trace_outlines(cutout):
            _check_count(cutout, count + len(outlines.shapes))
            file.write(((",\n" if count else "") + ",\n".join(_lines(cutout, outlines))).encode())
            count += len(outlines.shapes)
        file.write(b"\n]}\n")
    return f"{count:,} features"


def _check_count(cutout: Cutout, count: int) -> None:
    if count > MOST_FEATURES and not cutout.options.force:
        raise UserError(
            f"the {cutout.layer.name} make {count:,} features or more, past the {MOST_FEATURES:,} that a viewer loads "
            "from GeoJSON: export a part with --roi, such as --roi y=0:8000,x=0:8000, raise --min-area, "
            "or pass --force"
        )


def _lines(cutout: Cutout, outlines: Outlines) -> Iterator[str]:
    key, layer = named_by(cutout)
    categories = legend(cutout.result.record, layer)
    kind = "detection" if cutout.layer.numbered or cutout.options.split else "annotation"
    time = cutout.image.time
    plane = (
        ',"plane":' + _encode({"c": -1, "z": outlines.plane, "t": time})
        if cutout.image.ndim == 3 or outlines.plane or time
        else ""
    )
    single = shapely.get_num_geometries(outlines.shapes) == 1
    geometries = shapely.to_geojson(np.where(single, shapely.get_geometry(outlines.shapes, 0), outlines.shapes))
    for geometry, *values in zip(geometries, *(column.tolist() for column in outlines.columns.values()), strict=True):
        numbers = dict(zip(outlines.columns, values, strict=True))
        properties = {"objectType": kind, "label": numbers["label"], "measurements": numbers}
        if category := categories.get(numbers.get(key, 0)):
            properties["classification"] = {"name": category.name, "color": category.colour}
        yield f'{{"type":"Feature","geometry":{geometry[:-1]}{plane}}},"properties":{_encode(properties)}}}'
