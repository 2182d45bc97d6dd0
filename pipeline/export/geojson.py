"""GeoJSON as QuPath reads it. A georeferenced result is in its map coordinates, and names their system."""

import gzip
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from pipeline.errors import UserError
from pipeline.export.features import Batch, features, named_by
from pipeline.export.part import Part
from pipeline.results.legend import legend

MOST_FEATURES = 1_000_000

_encode = json.JSONEncoder(separators=(",", ":")).encode


def write(part: Part, path: Path) -> str:
    if part.layer == "regions":
        _check_count(part, part.result.table.count_rows(filter=part.row_filter))
    head: dict[str, Any] = {"type": "FeatureCollection"}
    if crs := part.image.crs:
        head["crs"] = {"type": "name", "properties": {"name": re.sub("^EPSG:", "urn:ogc:def:crs:EPSG::", crs)}}
    elif part.image.transform:
        head["crs"] = None  # map coordinates in no known system; with no such member, they would pass for pixels
    count = 0
    with gzip.open(path, "wb", 3) if path.suffix.lower() == ".gz" else path.open("wb") as file:
        file.write(f'{_encode(head)[:-1]},"features":[\n'.encode())
        for batch in features(part):
            _check_count(part, count + len(batch.shapes))
            file.write(((",\n" if count else "") + ",\n".join(_lines(part, batch))).encode())
            count += len(batch.shapes)
        file.write(b"\n]}\n")
    return f"{count:,} features"


def _check_count(part: Part, count: int) -> None:
    if count > MOST_FEATURES and not part.options.force:
        raise UserError(
            f"the {part.layer} make {count:,} features or more, past the {MOST_FEATURES:,} that a viewer loads from "
            "GeoJSON: export a part with --roi, such as --roi y=0:8000,x=0:8000, raise --min-area, or pass --force"
        )


def _lines(part: Part, batch: Batch) -> Iterator[str]:
    key, layer = named_by(part)
    categories = legend(part.result.summary, layer)
    kind = "detection" if part.layer == "regions" or part.options.split else "annotation"
    time = part.image.time
    plane = (
        ',"plane":' + _encode({"c": -1, "z": batch.plane, "t": time})
        if part.image.ndim == 3 or batch.plane or time
        else ""
    )
    single = shapely.get_num_geometries(batch.shapes) == 1
    geometries = shapely.to_geojson(np.where(single, shapely.get_geometry(batch.shapes, 0), batch.shapes))
    for geometry, *values in zip(geometries, *(column.tolist() for column in batch.columns.values()), strict=True):
        numbers = dict(zip(batch.columns, values, strict=True))
        properties = {"objectType": kind, "label": numbers["label"], "measurements": numbers}
        if category := categories.get(numbers.get(key, 0)):
            properties["classification"] = {"name": category.name, "color": category.colour}
        yield f'{{"type":"Feature","geometry":{geometry[:-1]}{plane}}},"properties":{_encode(properties)}}}'
