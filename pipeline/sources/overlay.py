"""A label or mask image laid over an image. It covers the whole of that image, at any scale."""

import logging
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path

import numpy as np

from pipeline.base.errors import UserError
from pipeline.base.geometry import Box, Grid, vec
from pipeline.config.input import Selection
from pipeline.sources.decoded import decoded_once
from pipeline.sources.image import Image
from pipeline.sources.readers import open_raster

log = logging.getLogger(__name__)

_SIDE = 4096  # of the overlay's pixels that are read at once


class Overlay:
    """A label or mask image, sampled at the pixels of another image.

    It gives the stored values, and ignores a palette. Nodata and transparent pixels are 0.
    """

    def __init__(self, path: str, image: Image, decoded: Path | None = None) -> None:
        self.source = Image(decoded_once(open_raster(path), decoded), Selection())
        self._image = image
        _check_fit(self.source, image)

    def read(self, box: Box) -> np.ndarray:
        """For each (z, y, x) pixel in a box of the image's crop, the overlay's value at its centre."""
        return self._sample(box.shift(self._image.crop.start), self._label, self.source.dtype)

    def cover(self, box: Box) -> np.ndarray:
        """Where any channel is not 0, in a box of the uncropped image."""
        return self._sample(box, lambda values: np.logical_or.reduce(values, axis=-1), np.dtype(bool))

    def _label(self, values: np.ndarray) -> np.ndarray:
        if (values[..., 1:] != values[..., :1]).any():
            raise UserError(f"{self.source.raster.name} is in colour: a label image holds one number for each pixel")
        return values[..., 0]

    def _sample(self, box: Box, flatten: Callable[[np.ndarray], np.ndarray], dtype: np.dtype) -> np.ndarray:
        theirs, ours, extents = self.source.whole.shape, self._image.whole.shape, self._image.extent
        out = np.zeros(box.shape, dtype)
        longest = (1, _SIDE, _SIDE) if theirs[0] == 1 else (_SIDE // 16,) * 3
        pieces = Grid(box.shape, vec(max(side * n // m, 1) for side, m, n in zip(longest, theirs, ours, strict=True)))
        for piece in map(pieces.box, range(len(pieces))):
            spans = zip(piece.shift(box.start).slices, theirs, extents, strict=True)
            places = [_centres(span, m / n, m) for span, m, n in spans]
            pixels = self.source.read(Box(vec(at[0] for at in places), vec(at[-1] + 1 for at in places)))
            values = flatten(
                pixels.values if pixels.valid is None else np.where(pixels.valid[..., None], pixels.values, False)
            )
            if values.any():
                for axis in (2, 1, 0):
                    if theirs[axis] != 1 and not theirs[axis] == ours[axis] == extents[axis]:
                        values = values.take(places[axis] - places[axis][0], axis)
                out[piece.slices] = values
        return out


def _centres(span: slice, ratio: Fraction, length: int) -> np.ndarray:
    """The overlay's pixel under the centre of each of the image's. `ratio` is the overlay's pixels in one of those."""
    doubled = 2 * np.arange(span.start, span.stop) + 1
    return np.minimum(doubled * ratio.numerator // (2 * ratio.denominator), length - 1)


def _check_fit(overlay: Image, image: Image) -> None:
    name, (depth, height, width) = overlay.raster.name, overlay.whole.shape
    planes, rows, columns = (image.lengths.get(axis, 1) for axis in "zyx")  # before any resampling
    # Each side of the smaller one may have been rounded by a pixel, and a thumbnail may be slightly stretched too.
    rounding = max(height + width, rows + columns)
    if abs(height * columns - width * rows) > rounding + 0.02 * height * columns or (depth > 1 and planes == 1):
        theirs, ours = (each.whole.shape[-each.info.ndim :] for each in (overlay, image))
        raise UserError(f"{name} has the shape {theirs}, whose proportions differ from the image's {ours}")
    if overlay.whole.shape == image.crop.shape != image.whole.shape:
        log.warning("%s has the shape of input.roi, but is laid over the whole image", name)
    if overlay.raster.transform and image.raster.transform:
        corners, wanted = _corners(overlay), _corners(image)
        pixel = np.ptp(wanted, axis=1).max() / min(max(height, width), max(rows, columns))
        if np.abs(corners - wanted).max() > pixel:
            raise UserError(f"{name} covers another area than the image: give it the same CRS and extent with gdalwarp")


def _corners(image: Image) -> np.ndarray:
    rows, columns = image.lengths["y"], image.lengths["x"]
    return np.reshape(image.raster.transform or (), (2, 3)) @ [[0, columns, 0], [0, 0, rows], [1, 1, 1]]
