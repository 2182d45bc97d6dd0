"""A label or mask image laid over an image. It covers all of that image at any scale, unless it says where it lies."""

import dataclasses
import json
import re
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import tifffile

from pipeline.base.errors import UserError
from pipeline.base.geometry import Box, Grid, vec
from pipeline.config.input import Selection
from pipeline.config.units import MICROMETRES
from pipeline.sources.decoded import decoded_once
from pipeline.sources.image import Image
from pipeline.sources.paths import open_binary
from pipeline.sources.raster import HOST, Destination, Raster
from pipeline.sources.readers import open_raster
from pipeline.store.urls import Location, location

_SIDE = 4096  # of the overlay's pixels that are read at once
_HEAD = 2**16  # bytes in which a codec's settings are looked for
_STRETCH = 0.02  # by which a thumbnail's proportions may be off
_LEAST_SCALING = 0.1  # by which the size of a label image that was scaled differs from the image's
_DENOMINATOR = 2**16  # the most in a stated scale or position, so that pixels are found in int64


class _Axis(NamedTuple):
    """The place of an overlay along one axis of the uncropped image."""

    ratio: Fraction  # the overlay's pixels in one of the image's
    length: int  # of the overlay
    start: Fraction | None = None  # the image's edge in the overlay's pixels; None if the overlay covers the image

    def under(self, span: slice) -> np.ndarray:
        """Find the overlay's pixel under the centre of each of the image's. It may lie beyond a placed overlay."""
        doubled = 2 * np.arange(span.start, span.stop) + 1
        whole, rest = np.divmod(doubled * self.ratio.numerator, 2 * self.ratio.denominator)
        if self.start is None:
            return np.minimum(whole, self.length - 1)
        rest = rest * self.start.denominator + 2 * self.ratio.denominator * self.start.numerator
        return whole + rest // (2 * self.ratio.denominator * self.start.denominator)


class Overlay:
    """A label or mask image, sampled at the pixels of another image, and at its time point.

    It gives the stored values, and ignores a palette. Nodata and transparent pixels are 0, as is all beyond it.
    """

    def __init__(self, path: str, image: Image, decoded: Location | None = None) -> None:
        raster = _open_for(path, image)
        time = image.info.time if raster.length("t") > 1 else 0
        self.source = Image(decoded_once(raster, decoded), Selection(time=time))
        self._image = image
        self._axes = _stated_place(path, self.source, image) or _stretched(self.source, image)

    def read(self, box: Box, into: Destination = HOST) -> np.ndarray:
        """Read the overlay's value at the centre of each (z, y, x) pixel in a box of the image's crop."""
        return self._sample(box.shift(self._image.crop.start), self._label, self.source.dtype, into)

    def cover(self, box: Box) -> np.ndarray:
        """Find where any channel is not 0, in a box of the uncropped image."""
        return self._sample(box, lambda values: np.logical_or.reduce(values, axis=-1), np.dtype(bool))

    def check_fits_closely(self) -> list[str]:
        """Refuse an overlay that is too rough a fit to outline things. Returns a warning if its scale is a guess."""
        overlay, image = self.source, self._image
        name = overlay.raster.name
        theirs, ours = (each.whole.shape[-each.info.ndim :] for each in (overlay, image))
        misfit = f"{name} does not fit the image: its shape is {theirs}, and the image's is {ours}"
        if overlay.info.ndim != image.info.ndim and image.crop.shape[0] > 1:  # a layer of one plane is read as flat
            raise UserError(misfit)
        is_placed = self._axes[-1].start is not None or (overlay.raster.transform and image.raster.transform)
        if is_placed or _has_shape_of(overlay, image, image.whole):
            return []
        # One scale must give its height and its width, each within a pixel. Near 1 it is more likely cut or padded.
        scales = [float(axis.ratio) for axis in self._axes]
        rounding = max(*scales[1:], 1) * sum(1 / length for length in ours[-2:])
        has_other_planes = scales[0] != 1 and abs(scales[0] - scales[2]) > max(scales[2], 1) / ours[0]
        if abs(scales[1] - scales[2]) > rounding or abs(scales[2] - 1) < _LEAST_SCALING or has_other_planes:
            raise UserError(misfit)
        return [f"{name} has the shape {theirs}, so it is scaled to cover the image's {ours}"]

    def _label(self, values: np.ndarray) -> np.ndarray:
        if (values[..., 1:] != values[..., :1]).any():
            raise UserError(f"{self.source.raster.name} is in colour: a label image holds one number for each pixel")
        return values[..., 0]

    def _sample(
        self, box: Box, flatten: Callable[[np.ndarray], np.ndarray], dtype: np.dtype, into: Destination = HOST
    ) -> np.ndarray:
        out = np.zeros(box.shape, dtype)
        axes = self._axes
        under = [axis.under(span) for axis, span in zip(axes, box.slices, strict=True)]
        ends = [at.searchsorted([0, axis.length]) for at, axis in zip(under, axes, strict=True)]
        covered = Box(*map(vec, zip(*ends, strict=True)))
        longest = (1, _SIDE, _SIDE) if axes[0].length == 1 else (_SIDE // 16,) * 3
        pieces = Grid(covered.shape, vec(max(side // axis.ratio, 1) for side, axis in zip(longest, axes, strict=True)))
        for piece in (pieces.box(index).shift(covered.start) for index in range(len(pieces))):
            places = [at[span] for at, span in zip(under, piece.slices, strict=True)]
            pixels = self.source.read(Box(vec(at[0] for at in places), vec(at[-1] + 1 for at in places)), into)
            values = flatten(
                pixels.values if pixels.valid is None else np.where(pixels.valid[..., None], pixels.values, False)
            )
            if values.shape == box.shape and all((np.diff(at) == 1).all() for at in places):
                return values
            if values.any():
                for axis in (2, 1, 0):
                    if values.shape[axis] != 1 and (np.diff(places[axis]) != 1).any():
                        values = values.take(places[axis] - places[axis][0], axis)
                out[piece.slices] = values
        return out


def _open_for(path: str, image: Image) -> Raster:
    """Open the series of an overlay that belongs to the image, and check what can be told of the file alone."""
    raster = open_raster(path)
    series, wanted = (each.series - each.auxiliary for each in (raster, image.raster))
    if series > 1 and series == wanted and image.info.series:
        raster.close()
        raster = open_raster(path, image.info.series)
    elif series > 1 and image.info.series:
        raise UserError(f"{path} has {series} series, but the image has {wanted}: save the one that belongs to it")
    raster = dataclasses.replace(raster, axes=_axes_like(raster, image))
    if raster.length("t") not in (1, image.info.times):
        raise UserError(
            f"{path} has {raster.length('t')} time points, but the image has {image.info.times}: it should have as "
            "many, or one for all"
        )
    if raster.orientation not in (1, image.raster.orientation):
        raise UserError(
            f"{path} has the orientation tag {raster.orientation}, which the image lacks, so it is not known which way "
            "it lies on the image: save it again without that tag, the same way up as the image's stored pixels"
        )
    if codec := _lossy_codec(raster):
        raise UserError(
            f"{path} is compressed as {codec}, which changes the values of a mask or of labels: save the original as "
            "PNG, or as a TIFF without loss"
        )
    return raster


def _axes_like(raster: Raster, image: Image) -> str:
    """Name an overlay's leading axes after the image's times and planes, where they are as long.

    A bare array has no names, and three or four planes of one are saved as the colours of a picture.
    """
    leading = [at for at in range(raster.axes.find("y")) if raster.shape[at] > 1]
    names = [raster.axes[at] for at in leading]
    wanted = {axis: length for axis, length in image.lengths.items() if axis in "tz" and length > 1}
    has_channels = "c" in names and raster.axes != image.raster.axes  # `input.axes` may have corrected that name
    if [raster.shape[at] for at in leading] != list(wanted.values()) or set(names) == set(wanted) or has_channels:
        return raster.axes
    renamed = dict(zip(leading, wanted, strict=True))
    return "".join(renamed.get(at, "q" if axis in wanted else axis) for at, axis in enumerate(raster.axes))


def _lossy_codec(raster: Raster) -> str | None:
    """Name the codec of a file, or of its first tile, if that loses values. A VRT or a stack has several files."""
    for path in raster.files[:2]:
        if raster.reader == "zarr" or location(path).is_dir() or path.lower().endswith(".ovr"):
            continue
        with open_binary(path, cached=True) as file:
            if (head := file.read(_HEAD)).startswith((b"II*", b"II+", b"MM\0")):
                file.seek(0)
                page = tifffile.TiffFile(file).pages.first
                file.seek(next((at for at, size in zip(page.dataoffsets, page.databytecounts, strict=True) if size), 0))
                head = file.read(_HEAD) if page.compression in tifffile.TIFF.IMAGE_COMPRESSIONS else b""
        if head.startswith(b"\xff\xd8") and not re.search(rb"\xff\xc3\x00[\x0b-\x14]", head):  # SOF3 is lossless
            return "JPEG"
        if head.startswith(b"RIFF") and b"VP8L" not in head[:64]:
            return "WebP"
        is_jpeg_2000 = head.startswith((b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP"))
        if is_jpeg_2000 and re.match(rb".*?\xff\x4f\xff\x51(?>.*?\xff\x52\x00).{10}\x00", head, re.DOTALL):
            return "lossy JPEG 2000"  # the COD segment names the irreversible wavelet
    return None


def _stretched(overlay: Image, image: Image) -> list[_Axis]:
    """Lay an overlay over the whole image, and refuse one that may be meant for a part."""
    name, (depth, height, width) = overlay.raster.name, overlay.whole.shape
    planes, rows, columns = (image.lengths.get(axis, 1) for axis in "zyx")  # before any resampling
    if overlay.raster.transform and image.raster.transform:
        _check_same_ground(overlay, image)
    elif not _has_shape_of(overlay, image, image.whole):
        if _has_shape_of(overlay, image, image.crop):
            raise UserError(
                f"{name} has the shape of input.roi, so it may cover that, or be a small copy of the whole image: "
                "pad it to the whole image, or if it is such a copy, save it at another size"
            )
        _check_stated_size(overlay, image)
    # Each side of the smaller one may have been rounded by a pixel.
    rounding = max(height + width, rows + columns)
    is_distorted = abs(height * columns - width * rows) > rounding + _STRETCH * height * columns
    is_as_read = (height, width) == image.whole.shape[1:]  # `input.resolution` may have changed the proportions
    if (is_distorted and not is_as_read) or (depth > 1 and planes == 1):
        theirs, ours = (each.whole.shape[-each.info.ndim :] for each in (overlay, image))
        raise UserError(f"{name} has the shape {theirs}, whose proportions differ from the image's {ours}")
    return [_Axis(length / extent, length) for length, extent in zip(overlay.whole.shape, image.extent, strict=True)]


def _has_shape_of(overlay: Image, image: Image, box: Box) -> bool:
    """Tell whether an overlay has the shape of a box of the image: as it is read, as it is stored, or on level 0."""
    ndim = overlay.info.ndim
    factors = np.array([(1, 1, 1), image.ratios, (1, *image.info.downsample)[-3:]], float)[:, -ndim:]
    errors = np.abs(factors * box.shape[-ndim:] - overlay.whole.shape[-ndim:])
    return bool((errors < np.maximum(factors / 2, 0.5) + 1e-6).all(axis=1).any())


def _check_stated_size(overlay: Image, image: Image) -> None:
    """Refuse an OME-TIFF that is a part of the image, to go by its pixel size. Other formats keep stale ones."""
    theirs, ours = overlay.info.pixel_size, image.info.pixel_size
    if theirs and ours and re.search(r"\.ome\.tiff?$", overlay.raster.name, re.IGNORECASE):
        width, wanted = theirs[-1] * overlay.whole.shape[2], ours[-1] * image.whole.shape[2]
        if abs(width - wanted) > max(theirs[-1], ours[-1]) + _STRETCH * wanted:
            raise UserError(
                f"{overlay.raster.name} is {width:.6g} µm wide, but the image is {wanted:.6g} µm: correct its pixel "
                "size, or if it covers a part, save it as OME-Zarr with a translation"
            )


def _check_same_ground(overlay: Image, image: Image) -> None:
    corners, wanted = _corners(overlay), _corners(image)
    size = np.ptp(wanted, axis=1).max()
    pixel = size / min(max(each.lengths["y"], each.lengths["x"]) for each in (overlay, image))
    is_elsewhere = np.abs(corners - wanted).max() > pixel
    if overlay.info.crs and image.info.crs and overlay.info.crs != image.info.crs:
        from rasterio.warp import transform

        # The same numbers in another zone are far away. Another name for the datum moves them a little at most.
        with suppress(Exception):  # a local grid has no conversion, and GDAL's errors have no public base class
            is_elsewhere |= np.abs(transform(overlay.info.crs, image.info.crs, *corners) - wanted).max() > size
    if is_elsewhere:
        raise UserError(
            f"{overlay.raster.name} covers another area than the image: give it the same CRS and extent with gdalwarp"
        )


def _corners(image: Image) -> np.ndarray:
    rows, columns = image.lengths["y"], image.lengths["x"]
    return np.reshape(image.raster.transform or (), (2, 3)) @ [[0, columns, 0], [0, 0, rows], [1, 1, 1]]


def _stated_place(path: str, overlay: Image, image: Image) -> list[_Axis] | None:
    """Place an OME-Zarr overlay by its scale and translation. None if it has none, or they say that it covers all."""
    raster, axes = overlay.raster, overlay.info.axes
    if raster.reader != "zarr" or raster.transform or not set(axes) <= set(raster.scale) & set(image.info.axes):
        return None
    scale, shift = (np.array([each.get(axis, 0) for axis in axes]) for each in (raster.scale, raster.translation))
    lengths = np.array(overlay.whole.shape[-len(axes) :])
    extent = np.array(image.extent[-len(axes) :], float)
    is_moved = bool((np.abs(shift) >= scale / 2).any())
    if not is_moved and not _states_a_grid(path, overlay, image):
        return None

    # For each frame that its numbers may be in: the sides of its pixels, and its near edges, in the image's pixels.
    frames = _frames(raster, image, axes)
    readings = [(scale / side, (shift - scale / 2 - origin) / side + 0.5) for side, origin in frames]
    for sides, edges in readings:
        slack = np.where(np.isclose(sides, 1), 0.49, np.maximum(sides, 1))
        is_as_large = (np.abs(sides * lengths - extent) < slack + _STRETCH * extent * (slack >= 1)).all()
        if is_as_large and (not is_moved or (np.abs(edges) < slack / 2 + 0.01).all()):
            return None
    if not (readings or is_moved):
        return None
    downsample = np.array(image.info.downsample[-len(axes) :])
    alike = [each for each in readings if np.allclose(each[0], 1) or np.allclose(each[0] * downsample, 1)]
    if not alike and (not readings or not np.allclose(readings, readings[0])):
        raise UserError(
            f"{path} has a scale or translation, but only one of it and the image has a unit of length: give both "
            "the same, in the file or with input.pixel_size"
        )
    sides, edges = (alike or readings)[0]
    if ((edges >= extent) | (edges + sides * lengths <= 0)).any():
        raise UserError(f"the translation of {path} puts it outside the image: was it made for another?")
    placed = [
        _Axis(_fraction(1 / side), length, _fraction(-edge / side))
        for side, edge, length in zip(sides.tolist(), edges.tolist(), lengths.tolist(), strict=True)
    ]
    return [_Axis(1 / image.extent[0], 1), *placed][-3:]


def _states_a_grid(path: str, overlay: Image, image: Image) -> bool:
    """Tell whether an OME-Zarr image at the origin has more than what writers fill in when they know no better."""
    import zarr

    from pipeline.sources.readers.zarr import store_for

    ndim = overlay.info.ndim
    level_0 = np.array(image.extent[-ndim:], float) * image.info.downsample[-ndim:]
    if np.allclose(level_0, overlay.whole.shape[-ndim:], 0, 0.5):
        return False
    if overlay.raster.unit or set(overlay.raster.scale.values()) != {1}:
        return True
    if image.info.unit or _has_shape_of(overlay, image, image.whole):
        return False
    attributes = dict(zarr.open(store_for(overlay.raster.files[0]), mode="r").attrs)
    return '"translation"' in json.dumps(attributes) and "seamfree" not in attributes  # `convert` always writes one


def _frames(overlay: Raster, image: Image, axes: str) -> list[tuple[np.ndarray, np.ndarray]]:
    """List the frames that an overlay may share with the image, each as the size and centre of the image's first pixel.

    They are that of the image's file, that of `input.pixel_size`, and for an overlay with no unit, level-0 pixels.
    """
    whole = image.uncropped
    file = image.raster
    count = len(axes)
    downsample = np.array(whole.downsample[-count:])
    frames = [(np.array(whole.scale[-count:]), np.array(whole.translation[-count:]), whole.unit)]
    if set(axes) <= set(file.scale):
        scale, shift = (np.array([each.get(axis, 0) for axis in axes]) for each in (file.scale, file.translation))
        sides = scale * np.array(image.ratios[-count:], float)
        frames.append((sides, shift + (sides - scale) / 2, file.unit))
    if overlay.unit is None:
        return [*((side, origin) for side, origin, _ in frames), (downsample, (downsample - 1) / 2)]
    factors = [unit and MICROMETRES[unit] / MICROMETRES[overlay.unit] for _, _, unit in frames]
    return [
        (side * factor, origin * factor) for (side, origin, _), factor in zip(frames, factors, strict=True) if factor
    ]


def _fraction(value: float) -> Fraction:
    return Fraction(value).limit_denominator(_DENOMINATOR)
