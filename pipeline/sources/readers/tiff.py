"""Open TIFF, BigTIFF, SVS, NDPI, OME-TIFF, ImageJ's TIFF and GeoTIFF through tifffile."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from pipeline.base.errors import UserError
from pipeline.sources.colours import from_ycbcr
from pipeline.sources.raster import Allocator, Raster, ReadWindow, check_size
from pipeline.sources.readers.geotiff import georeference
from pipeline.sources.readers.tiff_damage import logged_damage
from pipeline.sources.readers.tiff_metadata import channel_names, claimed_shapes, ome_pixels, pixel_sizes
from pipeline.sources.readers.tiff_windows import TiffReader


def open_raster(name: str, series: int, level: int) -> Raster:
    path = Path(name)
    with _damage_as_error(path):
        with tifffile.TiffFile(path) as tiff:
            if not tiff.pages:
                raise UserError(f"{path} is damaged or cut off: it has no pages")
            for shape in claimed_shapes(tiff):
                check_size(str(path), shape)
            companion = _companion(path, tiff)
            if companion is None:
                return _raster(path, tiff, series, level)
        xml = (
            companion.read_text("utf-8-sig")
            if companion.suffix in (".ome", ".xml")
            else tifffile.tiffcomment(companion)
        )
        with tifffile.TiffFile(path, omexml=xml) as tiff:
            return _raster(path, tiff, series, level, str(companion))


def _raster(path: Path, tiff: tifffile.TiffFile, series: int, level: int, *other_files: str) -> Raster:
    if series >= len(tiff.series):
        raise UserError(f"input.series is {series}, but {path} has {len(tiff.series)} series")
    levels = tiff.series[series].levels
    if level >= len(levels):
        raise UserError(f"input.level is {level}, but {path} has {len(levels)} levels")
    chosen, base, page = levels[level], levels[0], levels[level].keyframe
    axes = "".join(axis if axis in "tzcyxs" else "q" for axis in chosen.axes.lower())
    full, reduced = (dict(zip(each.axes.lower(), each.shape, strict=True)) for each in (base, chosen))
    downsample = {axis: full.get(axis, 1) / reduced.get(axis, 1) for axis in "zyx"}
    ome = ome_pixels(tiff, series)
    place = georeference(path, base.keyframe, downsample)
    sizes = place.get("sizes", {}) if place else pixel_sizes(tiff, base.keyframe, ome)

    reader, mask = TiffReader(chosen), _internal_mask(tiff, page)
    read: ReadWindow = reader.read
    # The codecs of whole pictures, such as JPEG, give RGB already.
    if page.photometric == PHOTOMETRIC.YCBCR and page.compression not in tifffile.TIFF.IMAGE_COMPRESSIONS:
        read = from_ycbcr(read, axes.index("s"))
    extras = enumerate(page.extrasamples, page.samplesperpixel - len(page.extrasamples))
    alpha = next((sample for sample, kind in extras if kind != EXTRASAMPLE.UNSPECIFIED), None)
    nodata = base.keyframe.tags.valueof("GDAL_NODATA")
    return Raster(
        name=str(path),
        axes=axes,
        shape=tuple(chosen.shape),
        dtype=chosen.dtype,
        tile=reader.tile,
        read=read if mask is None else _within(read, mask, axes),
        files=tuple(dict.fromkeys((str(path), *reader.files, *other_files))),
        series=len(tiff.series),
        levels=len(levels),
        has_gaps=reader.has_gaps or mask is not None,
        palette=None if tiff.is_ome or tiff.is_imagej else _palette(page),
        rgb=page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR) and "c" not in axes,
        alpha=None if "c" in axes and tiff.is_ome else alpha,
        channel_names=channel_names(base.keyframe, ome),
        nodata=float(nodata.replace(",", ".")) if nodata else None,
        downsample=downsample,
        scale={axis: size * downsample[axis] for axis, size in sizes.items()},
        translation={axis: (factor - 1) / 2 * sizes.get(axis, 1) for axis, factor in downsample.items()},
        unit=place.get("unit", "micrometer") if sizes else None,
        crs=place.get("crs"),
        transform=place.get("transform"),
    )


@contextmanager
def _damage_as_error(path: Path) -> Iterator[None]:
    with logged_damage() as damage:
        try:
            yield
        except UserError:
            if not damage:
                raise
        except OSError as error:
            raise UserError(f"cannot read {error.filename or path}: {error.strerror or error}") from error
        except Exception as error:  # a damaged header can fail anywhere in the parser
            raise UserError(f"{path} is damaged or cut off: {error}") from error
    if damage:
        state = "missing a file of its set" if "FileNotFoundError" in damage[0] else "damaged or cut off"
        raise UserError(f"{path} is {state}: {damage[0]}")


def _companion(path: Path, tiff: tifffile.TiffFile) -> Path | None:
    """The file that describes a set of OME-TIFF files which hold only pixels."""
    if "BinaryOnly" not in (tiff.ome_metadata or ""):
        return None
    pointer = ElementTree.fromstring(tiff.ome_metadata).find("{*}BinaryOnly")
    return None if pointer is None else path.parent / pointer.attrib["MetadataFile"]


def _palette(page: Any) -> np.ndarray | None:
    if page.samplesperpixel > 1 or page.dtype.kind not in "bu" or page.bitspersample > 16:
        return None
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        return (page.colormap.T >> (8 if page.colormap.max() > 255 else 0)).astype(np.uint8)
    if page.photometric == PHOTOMETRIC.MINISWHITE and "PhotometricInterpretation" in page.tags:
        return np.arange(2**page.bitspersample, dtype=np.promote_types(page.dtype, np.uint8))[::-1, None]
    return None


def _internal_mask(tiff: tifffile.TiffFile, page: Any) -> TiffReader | None:
    for level in (level for series in tiff.series for level in series.levels):
        if level.keyframe.is_mask and not page.is_mask and level.shape == (page.imagelength, page.imagewidth):
            return TiffReader(level)
    return None


def _within(read: ReadWindow, mask: TiffReader, axes: str) -> ReadWindow:
    def read_masked(selection: tuple[slice, ...], allocate: Allocator) -> tuple[np.ndarray, np.ndarray | None]:
        values, present = read(selection, allocate)
        kept, _ = mask.read((selection[axes.index("y")], selection[axes.index("x")]), np.empty)
        if kept.all():
            return values, present
        kept = np.expand_dims(kept != 0, [a for a, axis in enumerate(axes) if axis not in "yx"])
        return values, np.broadcast_to(kept, values.shape) if present is None else present & kept

    return read_masked
