"""Vector shapes, placed on an image: annotations, masks and zones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import shapely

from pipeline.base.errors import UserError
from pipeline.base.extras import require
from pipeline.base.geometry import Box, Vec, vec
from pipeline.sources.image import ImageInfo
from pipeline.sources.rasterize import fill, trace
from pipeline.sources.shape_files import WGS84, VectorFeatures, read_features

_FAR = 2.0**50  # pixels; a larger coordinate is taken as an error


@dataclass(frozen=True, eq=False)
class Shapes:
    """Shapes in the pixel coordinates of an image's crop, each with its class and plane."""

    geometries: np.ndarray  # of shapely geometries, in the (x, y) of the corners of the image's pixels
    classes: list[str | int | None]
    planes: list[int | None]  # z in the image, or None for a shape on every plane
    shape: Vec  # of the image

    def __len__(self) -> int:
        return len(self.geometries)

    def select(self, keep: Sequence[bool] | np.ndarray) -> "Shapes":
        """The shapes for which `keep` is true, renumbered."""
        chosen = np.flatnonzero(keep)
        classes, planes = [self.classes[i] for i in chosen], [self.planes[i] for i in chosen]
        return Shapes(self.geometries[chosen], classes, planes, self.shape)

    def bounds(self, index: int) -> Box:
        """A box that holds all pixels of a shape. It is empty for a shape off the image."""
        return self._bounds(self.geometries[index], self.planes[index]) & Box.of(self.shape)

    def rasterize(self, box: Box, smallest_wins: bool = False) -> np.ndarray:
        """The number, from 1, of the shape on each (z, y, x) pixel of a box, and 0 where there is none.

        Where shapes overlap, the last wins; or with `smallest_wins`, the smallest polygon, and so any inner one.
        """
        return self._paint(box, np.arange(1, len(self) + 1, dtype=np.int32), smallest_wins)

    def cover(self, box: Box) -> np.ndarray:
        """Whether any shape is on each pixel of a box."""
        return self._paint(box, np.ones(len(self), bool))

    def cover_of(self, index: int, box: Box) -> np.ndarray:
        """Whether one shape is on each pixel of a box."""
        return Shapes(self.geometries[index : index + 1], [None], [self.planes[index]], self.shape).cover(box)

    def _paint(self, box: Box, values: np.ndarray, smallest_wins: bool = False) -> np.ndarray:
        out = np.zeros(box.shape, values.dtype)
        tree, owners = self._parts
        order = np.sort(tree.query(shapely.box(box.start[2], box.start[1], box.stop[2], box.stop[1])))
        if smallest_wins:
            order = order[np.argsort(-shapely.area(tree.geometries[order]), kind="stable")]
        for index in order:
            part, owner = tree.geometries[index], owners[index]
            place = self._bounds(part, self.planes[owner]) & box
            if not place.size:
                continue
            window = out[place.within(box).slices]
            if isinstance(part, shapely.Polygon):
                np.copyto(window, values[owner], where=fill(part, place))
            else:
                window[:, *trace(part, place)] = values[owner]
        return out

    def _bounds(self, geometry: Any, plane: int | None) -> Box:
        left, top, right, bottom = map(math.floor, geometry.bounds)
        near, far = (0, self.shape[0]) if plane is None else (plane, plane + 1)
        return Box(vec((near, top, left)), vec((far, bottom + 1, right + 1)))

    @cached_property
    def _parts(self) -> tuple[shapely.STRtree, np.ndarray]:
        """Single polygons, lines and points, and the shape of each. Lines end at the image, to bound their pixels."""
        parts, owners = self.geometries.copy(), np.arange(len(self))
        while (shapely.get_type_id(parts) >= shapely.GeometryType.MULTIPOINT).any():
            parts, index = shapely.get_parts(parts, return_index=True)
            owners = owners[index]
        lines = shapely.get_dimensions(parts) == 1
        parts[lines] = shapely.clip_by_rect(parts[lines], -1, -1, self.shape[2] + 1, self.shape[1] + 1)
        return shapely.STRtree(parts), owners


def read_shapes(path: str, image: ImageInfo, class_field: str | None = None) -> Shapes:
    """The shapes of a file that lie at the image's time point, in the file's order."""
    features = read_features(path)
    return place_shapes(path, features, image, _classes(path, features.properties, class_field))[0]


def place_shapes(
    path: str, features: VectorFeatures, image: ImageInfo, classes: list[str | int | None]
) -> tuple[Shapes, list[int]]:
    """Those of a file's shapes that lie at the image's time point, and their places in `features`."""
    geometries = np.array(features.geometries, object)
    points = shapely.get_coordinates(geometries)
    with np.errstate(all="ignore"):
        points = _to_pixels(path, points, features, image)
    if not (np.abs(points) < _FAR).all():
        raise UserError(f"{path} holds a coordinate that is not finite, or is past the limit of {_FAR:.0e} pixels")
    depth = image.downsample[0] if image.ndim == 3 else 1
    shapes = Shapes(
        shapely.set_coordinates(geometries, points),
        classes,
        [plane and math.floor((plane[0] + 0.5) / depth) - image.origin[0] for plane in features.planes],
        image.shape,
    )
    now = np.array([plane is None or plane[1] == image.time for plane in features.planes], bool)
    kept = now & ~shapely.is_empty(geometries)
    return shapes.select(kept), np.flatnonzero(kept).tolist()


def _to_pixels(path: str, points: np.ndarray, features: VectorFeatures, image: ImageInfo) -> np.ndarray:
    if features.crs is not None and image.crs is None:
        raise UserError(f"{path} is in map coordinates ({features.crs:.40}), but the image has no CRS")
    if image.transform is None or (features.from_qupath and features.crs is None):
        return points / image.downsample[:-3:-1] - image.origin[:-3:-1]
    crs = features.crs or WGS84
    if image.crs is not None and features.crs is None and (np.abs(points) > (360, 90)).any():
        raise UserError(f"{path} names no CRS, so it should hold longitudes and latitudes: save it with its CRS")
    if image.crs not in (None, crs) and len(points):
        warp = require("rasterio.warp", f"reprojecting {path}")
        try:
            points = np.transpose(warp.transform(crs, image.crs, *points.T))
        except Exception as error:  # GDAL's errors have no public base class
            raise UserError(f"cannot reproject {path} from {crs:.40} to the image's CRS: {error}") from error
    a, b, c, d, e, f = image.transform
    x, y = (points - (c, f)).T
    return np.column_stack([e * x - b * y, a * y - d * x]) / (a * e - b * d)


def _classes(path: str, properties: list[dict[str, Any]], field: str | None) -> list[str | int | None]:
    fields = dict.fromkeys(name for shape in properties for name in shape)
    if field is not None and properties and field not in fields:
        raise UserError(f"svm.class_field is {field!r}, but the fields of {path} are {list(fields)}")
    return [class_of(shape.get(field or "classification")) for shape in properties]


def class_of(value: Any, keep_ignored: bool = False) -> str | int | None:
    """The value of a field as a name or a number. QuPath marks a class that is to be ignored with an asterisk."""
    if isinstance(value, dict):  # QuPath's classification
        names = value.get("names")
        value = value.get("name") or (": ".join(map(str, names)) if isinstance(names, list) else None)
        return None if str(value).endswith("*") and not keep_ignored else class_of(value)
    if isinstance(value, float):  # a column of integers with a gap in it is read as floats
        return None if math.isnan(value) else int(value) if value.is_integer() else str(value)
    return value if value is None or type(value) is int else str(value).strip() or None
