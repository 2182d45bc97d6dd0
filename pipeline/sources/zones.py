"""Zones: named shapes, each of which is counted on its own."""

from dataclasses import dataclass
from typing import Any

from pipeline.base.errors import UserError
from pipeline.sources.info import ImageInfo
from pipeline.sources.paths import is_shapes
from pipeline.sources.shape_files import read_features
from pipeline.sources.shapes import Shapes, class_of, place_shapes

_NAME_FIELDS = ("name", "classification", "class")  # in upper or lower case


@dataclass(frozen=True)
class Zones:
    """The shapes of a file that lie at an image's time point, in the file's order."""

    shapes: Shapes
    names: list[str]
    numbers: list[int]  # among all shapes of the file, from 1


def read_zones(path: str, image: ImageInfo) -> Zones:
    """Read zones. Each is called by its name, else its class, else its number."""
    if not is_shapes(path):
        raise UserError(f"zones should be shapes in a GeoJSON, GeoPackage, FlatGeobuf or shapefile, not {path}")
    features = read_features(path)
    shapes, places = place_shapes(path, features, image, [None] * len(features.geometries))
    return Zones(shapes, [_name(features.properties[at]) or str(at + 1) for at in places], [at + 1 for at in places])


def _name(properties: dict[str, Any]) -> str | None:
    fields = {field.lower(): value for field, value in reversed(properties.items())}
    names = (class_of(fields.get(field), keep_ignored=True) for field in _NAME_FIELDS)
    return next((str(name) for name in names if name is not None), None)
