"""Read shapes from GeoJSON, GeoPackage, FlatGeobuf or shapefile, in the file's own coordinates."""

import gzip
import json
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import shapely
from shapely.geometry import shape

from pipeline.base.errors import UserError
from pipeline.base.extras import require
from pipeline.sources.paths import GIS_SUFFIXES, locate

WGS84 = "EPSG:4326"


@dataclass(frozen=True)
class VectorFeatures:
    """The shapes of a file. Each list has an item for each shape."""

    geometries: list[Any]
    properties: list[dict[str, Any]]
    planes: list[tuple[int, int] | None]  # z and t
    crs: str | None  # None where the file names none
    from_qupath: bool = False  # QuPath writes no `crs` member, not even a null


def read_features(path: str) -> VectorFeatures:
    """Read a file of shapes. Its extension decides the format."""
    file = locate(path)
    return _read_gis(file) if file.suffix.lower() in GIS_SUFFIXES else _read_geojson(file)


def _read_geojson(path: Path) -> VectorFeatures:
    try:
        data = path.read_bytes()
        top = json.loads(gzip.decompress(data) if path.suffix.lower() == ".gz" else data)
    except (OSError, EOFError, ValueError, RecursionError, zlib.error) as error:
        raise UserError(f"cannot read {path} as GeoJSON in UTF-8: {error}") from error
    geometries, properties, planes = [], [], []
    from_qupath, place = False, "its top level"
    try:
        crs = _named_crs(top["crs"]["properties"]["name"]) if isinstance(top, dict) and top.get("crs") else None
        for number, feature in enumerate(top if isinstance(top, list) else top.get("features", [top]), 1):
            place = f"feature {number}"
            geometry = feature.get("geometry", feature)
            if geometry is None:
                continue
            geometries.append(shape(geometry))
            properties.append(dict(feature.get("properties") or {}))
            is_object = _is_qupath_object(feature, properties[-1])
            plane = geometry.get("plane", {} if is_object else None)  # QuPath leaves out the first plane
            planes.append(None if plane is None else (int(plane.get("z", 0)), int(plane.get("t", 0))))
            from_qupath |= is_object
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError, shapely.errors.ShapelyError) as error:
        raise UserError(f"{path} is not GeoJSON: {place} holds no valid shape ({error})") from error
    return VectorFeatures(geometries, properties, planes, crs, from_qupath and "crs" not in top)


def _is_qupath_object(feature: dict[str, Any], properties: dict[str, Any]) -> bool:
    return (
        bool(properties.keys() & {"objectType", "object_type"})
        or isinstance(properties.get("classification"), dict)
        or re.fullmatch(r"Path\w+Object", str(feature.get("id"))) is not None
    )


def _named_crs(name: str) -> str:
    code = re.fullmatch(r"(?:urn:ogc:def:crs:)?EPSG:(?:[\d.]*:)?(\d+)", name, re.IGNORECASE)
    return f"EPSG:{code[1]}" if code else WGS84 if name.endswith("CRS84") else name


def _read_gis(path: Path) -> VectorFeatures:
    pyogrio = require("pyogrio", f"reading {path}")
    try:
        layers = [name for name, geometry_type in pyogrio.list_layers(path) if geometry_type]
        if len(layers) != 1:
            raise UserError(f"{path} should hold one layer of shapes, but has {layers}: save one to a file of its own")
        meta, _, wkb, columns = pyogrio.raw.read(path, layer=layers[0], force_2d=True)
        geometries = shapely.from_wkb(wkb)
    except (RuntimeError, shapely.errors.ShapelyError) as error:
        raise UserError(f"cannot read {path}: {error}") from error
    fields = {name: column.tolist() for name, column in zip(meta["fields"], columns, strict=True)}
    rows = [row for row, geometry in enumerate(geometries) if geometry is not None]
    properties = [{name: values[row] for name, values in fields.items()} for row in rows]
    return VectorFeatures(list(geometries[rows]), properties, [None] * len(rows), meta["crs"])
