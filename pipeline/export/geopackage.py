"""A GeoPackage of one layer, in the raster's coordinate system and with a spatial index."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import shapely

from pipeline.errors import UserError
from pipeline.export.features import Batch, column_names, features, named_by
from pipeline.export.part import Part
from pipeline.results.legend import legend
from pipeline.sources.formats import geo_module


def check_replaceable(path: Path, layer: str) -> None:
    pyogrio = geo_module("pyogrio", "a GeoPackage")
    try:
        others = [name for name, _ in pyogrio.list_layers(path) if name != layer]
    except pyogrio.errors.DataSourceError:
        return
    if others:
        raise UserError(f"{path} holds the layer {others[0]}, which would be lost: choose another name")


def write(part: Part, path: Path) -> str:
    pyogrio = geo_module("pyogrio", "a GeoPackage")
    key, layer = named_by(part)
    names = {value: category.name for value, category in legend(part.result.summary, layer).items()}
    floats = [name for name, dtype in part.rows.dtypes.items() if dtype.kind == "f"] if part.layer == "regions" else []
    fields = {name: pa.float64() if name in floats else pa.int64() for name in column_names(part)}
    fields |= {"class_name": pa.string()} if layer == "classes" else {}
    fields |= {"z": pa.int64()} if part.image.ndim == 3 else {}
    schema = pa.schema(fields | {"geom": pa.binary()})
    count, failure = 0, None

    def records(batch: Batch) -> pa.RecordBatch:
        columns = batch.columns | {"z": np.full(len(batch.shapes), batch.plane), "geom": shapely.to_wkb(batch.shapes)}
        if layer == "classes":
            columns["class_name"] = np.array([names.get(value) for value in batch.columns[key].tolist()], object)
        return pa.record_batch([columns[name] for name in schema.names], schema=schema)

    def stream() -> Iterator[pa.RecordBatch]:
        nonlocal count, failure
        try:
            for batch in features(part):
                count += len(batch.shapes)
                yield records(batch)
        except BaseException as error:  # on its way through GDAL, a refusal or a signal would lose its type
            failure = error

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'crs' was not provided")
        pyogrio.write_arrow(
            pa.RecordBatchReader.from_batches(schema, stream()),
            path,
            layer=part.layer,
            geometry_name="geom",
            geometry_type="MultiPolygon",
            crs=part.image.crs,
            dataset_options={"VERSION": "1.2"},  # an older GDAL warns of later versions
        )
    if failure:
        raise failure
    return f"{count:,} features"
