"""A file that gives each thing in an image an *id*: a label image, a layer of a result, or shapes."""

import threading
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol, Self

import numpy as np

from pipeline.base.errors import UserError
from pipeline.base.geometry import Box
from pipeline.sources import FileSource, Source
from pipeline.sources.fingerprints import fingerprint
from pipeline.sources.image import Image
from pipeline.sources.masks.overlay import Overlay
from pipeline.sources.raster import HOST, Destination
from pipeline.sources.shapes import is_qupath_object, is_shapes, read_features

_OPENING = threading.Lock()


class Ids(Protocol):
    """An open file of ids, placed on an image."""

    dtype: np.dtype  # int64, or uint64 where the file's own type is that
    warnings: list[str]

    def read(self, box: Box, into: Destination = HOST) -> np.ndarray:
        """Read the id of each (z, y, x) pixel in a box of the image's crop, with 0 for none. No mask applies."""


@dataclass(frozen=True)
class LabelFile:
    """The name of a file of ids, small enough to send to workers."""

    path: str
    fingerprint: str

    @classmethod
    def of(cls, path: str) -> Self:
        return cls(path, fingerprint(path))

    def open(self, source: Source) -> Ids:
        """Place the file on an image, once in each process."""
        with _OPENING:
            return _open(self, source)


@lru_cache(maxsize=4)
def _open(file: LabelFile, source: Source) -> Ids:
    return _ShapeIds(file.path, source.open()) if is_shapes(file.path) else _ImageIds(file.path, source)


class _ImageIds:
    """The values of a label image."""

    def __init__(self, path: str, source: Source) -> None:
        shared = source.decoded if isinstance(source, FileSource) else None
        self._path = path
        self._overlay = Overlay(path, source.open(), shared and shared / "ids")
        self.warnings = self._overlay.check_fits_closely()
        self.dtype = np.dtype(np.uint64 if self._overlay.source.dtype == np.uint64 else np.int64)

    def read(self, box: Box, into: Destination = HOST) -> np.ndarray:
        values = self._overlay.read(box, into)
        if values.dtype.kind == "u":  # widening them would take longer than decoding did
            return values
        is_wrong = values < 0
        if values.dtype.kind == "f":
            is_wrong |= (values != np.floor(values)) | (values >= 2.0**63)
        if is_wrong.any():
            raise UserError(
                f"{self._path} is not a label image: it holds {values[is_wrong][0]:g}, "
                "but labels are whole numbers from 1, with 0 for the background"
            )
        return values.astype(self.dtype, copy=False)


class _ShapeIds:
    """Each shape's place in its file. Where shapes overlap, the smallest has the pixel."""

    def __init__(self, path: str, image: Image) -> None:
        from pipeline.sources.shapes.placed import check_on_image, place_shapes

        features = read_features(path, image.info)
        shapes, places = place_shapes(path, features, image.info)
        whole = shapes if image.crop == image.whole else place_shapes(path, features, image.uncropped)[0]
        check_on_image(path, features, whole, image.uncropped)

        # QuPath exports the annotation in which it looked for cells together with those cells.
        kinds = np.array([_qupath_kind(features.properties[at]) for at in places], str)
        is_parent = (kinds == "annotation") & np.isin(kinds, ("detection", "cell")).any()
        parents = int(is_parent.sum())
        self.warnings = [f"{path} holds detections, so its annotations ({parents}) are left out"] if parents else []
        self.dtype = np.dtype(np.int64)
        self._shapes = shapes.select(~is_parent)
        self._ids = np.append(0, np.array(features.numbers, np.int64)[places][~is_parent])

    def read(self, box: Box, into: Destination = HOST) -> np.ndarray:
        return self._ids[self._shapes.rasterize(box, smallest_wins=True)]


def _qupath_kind(properties: dict[str, object]) -> str:
    """Give an object's type in QuPath, such as `cell`, which early versions wrote as the id `PathCellObject`."""
    if not is_qupath_object(properties):
        return ""
    kind = str(properties.get("objectType") or properties.get("object_type") or properties.get("id"))
    return kind.removeprefix("Path").removesuffix("Object").lower()
