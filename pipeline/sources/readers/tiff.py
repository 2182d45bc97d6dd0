"""Open TIFF, BigTIFF, SVS, NDPI, QPTIFF, OME-TIFF, ImageJ's TIFF and GeoTIFF through tifffile, here or at a URL."""

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

from pipeline.base.errors import RunError, SetupError, UserError
from pipeline.sources.paths import is_remote, open_binary, side_files
from pipeline.sources.raster import (
    HOST,
    Raster,
    ReadWindow,
    check_choice,
    check_size,
    for_all_channels,
    level_grid,
    orientation_of,
)
from pipeline.sources.readers import tiff_metadata
from pipeline.sources.readers.assemble import as_signed, from_ycbcr, with_mask
from pipeline.sources.readers.errors import logged_damage, reason
from pipeline.sources.readers.tiff_windows import JPEG_2000, TiffReader


def open_raster(path: str, series: int, level: int) -> Raster:
    """Open a series. tifffile lists the tiles, and GDAL interprets GeoTIFF's tags and any side files."""
    with _damage_as_error(path), ExitStack() as stack:
        tiff, companions = _open_file(path, stack)
        check_choice(path, "series", series, len(tiff.series))
        levels = tiff.series[series].levels
        first = levels[0].keyframe
        beside = side_files(path) if first is tiff.pages.first else []
        is_scene = tiff_metadata.has_geo_tags(first) or bool(beside)
        decodes = _only_gdal_decodes(first)
        if not (is_scene or decodes):
            check_choice(path, "level", level, len(levels))
            return _raster(path, tiff, series, level, None, companions)[0]

        from pipeline.sources.readers import gdal, gdal_view

        view = gdal_view.GdalView.of_tiff(path, first, beside, decodes)
        check_choice(path, "level", level, max(len(levels), view.raster.levels))
        if level >= len(levels):  # an overview that tifffile does not find, such as in a side file
            return gdal.open_raster(path, 0, level)
        nodata = view.raster.nodata if isinstance(view.raster.nodata, float) else None
        exact = _wide_nodata(first, nodata)
        # To GDAL a tile with no bytes holds nodata, or else 0. In a slide it was not scanned.
        fill = (exact or nodata or 0) if is_scene and not first.is_svs else None
        raster, masked = _raster(path, tiff, series, level, fill, companions)
        return view.describe(dataclasses.replace(raster, nodata=exact), decodes, masked)


def _wide_nodata(page: Any, rounded: float | None) -> int | None:
    """Give the nodata of 64-bit integers as tifffile reads it, since rasterio rounds it to a float or drops it."""
    is_wide = page.dtype.kind in "iu" and abs(int(page.nodata)) > 2**53
    return int(page.nodata) if is_wide and rounded in (None, float(page.nodata)) else None


def _open_file(path: str, stack: ExitStack) -> tuple[tifffile.TiffFile, tuple[str, ...]]:
    """The file, which `stack` closes, and the companion that describes it, if any."""
    file = stack.enter_context(open_binary(path, cached=True)) if is_remote(path) else path
    tiff = stack.enter_context(tifffile.TiffFile(file))
    if not tiff.pages:
        raise UserError(f"{path} is damaged or cut off: it has no pages")
    for shape in tiff_metadata.claimed_shapes(tiff):
        check_size(path, shape)
    if tiff.pages.first.is_scn:  # OpenSlide refuses one that is cut off, and its macro must not then stand in for it
        for each in tiff.series:
            TiffReader(each, path)
    xml, companions = tiff_metadata.better_ome_xml(path, tiff)
    if xml is None:
        return tiff, companions
    file = stack.enter_context(open_binary(path, cached=True)) if is_remote(path) else path
    return stack.enter_context(tifffile.TiffFile(file, omexml=xml)), companions


def _only_gdal_decodes(page: Any) -> bool:
    """Tell whether a page needs GDAL: tifffile drops LERC's mask of NaN, and fails on planar RGB in JPEG."""
    has_nan = page.compression == COMPRESSION.LERC and page.dtype.kind == "f"
    is_planar_rgb = page.photometric == PHOTOMETRIC.RGB and page.planarconfig == PLANARCONFIG.SEPARATE
    return has_nan or (page.compression == COMPRESSION.JPEG and is_planar_rgb)


def _raster(
    path: str, tiff: tifffile.TiffFile, series: int, level: int, fill: float | None, companions: tuple[str, ...]
) -> tuple[Raster, bool]:
    """Make the raster, without what GeoTIFF's tags say, and tell whether it has an internal mask.

    A tile with no bytes holds `fill`, or if that is None, is masked.
    """
    levels = tiff.series[series].levels
    chosen = levels[level]
    base = levels[0]
    page = levels[level].keyframe
    axes = "".join(axis if axis in "tzcyxs" else "q" for axis in chosen.axes.lower())
    if page_names := tiff_metadata.page_names(base):
        axes = axes.replace("q", "c")
    markers, filters = tiff_metadata.markers_and_filters(base)
    full, reduced = (dict(zip(each.axes.lower(), each.shape, strict=True)) for each in (base, chosen))
    downsample = {axis: full.get(axis, 1) / reduced.get(axis, 1) for axis in "zyx"}
    described = tiff_metadata.pixels_element(tiff, series)
    is_placed = "ModelTiepointTag" in base.keyframe.tags or "ModelTransformationTag" in base.keyframe.tags
    sizes = (
        {} if is_placed else tiff_metadata.ome_pixel_sizes(described) or tiff_metadata.pixel_sizes(tiff, base.keyframe)
    )

    reader = TiffReader(chosen, path, fill)
    read: ReadWindow = reader.read
    if _is_ycbcr(page, reader):
        read = from_ycbcr(read, axes.index("s"))
    calibration = tiff_metadata.imagej_calibration(tiff)
    dtype = chosen.dtype
    if calibration == (1, -32768) and dtype == np.uint16:
        read = as_signed(read)
        dtype = np.dtype(np.int16)
        calibration = None
    if mask := _internal_mask(path, tiff, page):
        read = with_mask(read, lambda rows, columns: mask.read((rows, columns), HOST)[0], axes)

    extras = enumerate(page.extrasamples, page.samplesperpixel - len(page.extrasamples))
    alpha = next((sample for sample, kind in extras if kind != EXTRASAMPLE.UNSPECIFIED), None)
    is_rgb = page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR) and "c" not in axes
    warnings = [*tiff_metadata.scale_warnings(path, base.keyframe)]
    if reader.empty and fill is None:
        warnings.append(
            f"{path} has {reader.empty:,} empty {reader.kind}{'s' * (reader.empty > 1)}, whose pixels are masked"
        )
    raster = Raster(
        name=path,
        axes=axes,
        shape=tuple(chosen.shape),
        dtype=dtype,
        tile=reader.tile,
        read=read,
        slow_tiles=page.compression in JPEG_2000 and not is_remote(path),
        files=tuple(dict.fromkeys((path, *reader.files, *companions))),
        warnings=tuple(warnings),
        series=len(tiff.series),
        series_names=tuple(each.name or "" for each in tiff.series),
        auxiliary=sum(tiff_metadata.is_auxiliary(each) for at, each in enumerate(tiff.series) if at != series),
        level=level,
        levels=len(levels),
        has_gaps=bool(reader.empty and fill is None) or mask is not None,
        palette=None if tiff.is_ome or tiff.is_imagej else _palette(page),
        rgb=is_rgb or ("s" not in axes and tiff_metadata.is_ome_rgb(described)),
        alpha=None if "s" not in axes or ("c" in axes and tiff.is_ome) else alpha,
        channel_names=tiff_metadata.ome_channel_names(described) or markers or page_names,
        channel_aliases=filters,
        bits=tiff_metadata.ome_significant_bits(described) or tiff_metadata.significant_bits(base.keyframe),
        calibration=for_all_channels(*calibration, chosen.shape) if calibration else (),
        orientation=orientation_of(base.keyframe.tags.valueof("Orientation")),
        has_icc_profile="InterColorProfile" in base.keyframe.tags,
        **level_grid(sizes, downsample),
    )
    return raster, mask is not None


@contextmanager
def _damage_as_error(path: str) -> Iterator[None]:
    with logged_damage() as damage:
        try:
            yield
        except UserError as error:
            if not damage or isinstance(error, SetupError):
                raise
        except (ImportError, RunError):  # it is no damage to the file
            raise
        except OSError as error:
            raise UserError(f"cannot read {error.filename or path}: {reason(error)}") from error
        except Exception as error:  # a damaged header can fail anywhere in the parser
            state = "cannot be read" if is_remote(path) else "is damaged or cut off"
            raise UserError(f"{path} {state}: {reason(error)}") from error
    if damage:
        advice = ", which must be local" if is_remote(path) else ""
        raise UserError(f"{path} is damaged or cut off, or is missing a file of its set{advice}: {damage[0]}")


def _is_ycbcr(page: Any, reader: TiffReader) -> bool:
    """Whether the decoded samples are still YCbCr. The codecs of whole pictures, such as JPEG, give RGB already."""
    if page.compression == COMPRESSION.APERIO_JP2000_YCBC and page.samplesperpixel == 3 and page.dtype == np.uint8:
        # The decoder converts only where chroma is subsampled. The header gives each component's steps at byte 43.
        head = reader.first_bytes(51)
        return head.startswith(b"\xff\x4f") and head[46:48] == b"\1\1"
    return page.photometric == PHOTOMETRIC.YCBCR and page.compression not in tifffile.TIFF.IMAGE_COMPRESSIONS


def _palette(page: Any) -> np.ndarray | None:
    if page.samplesperpixel > 1 or page.dtype.kind not in "bu" or page.bitspersample > 16:
        return None
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        return (page.colormap.T >> (8 if page.colormap.max() > 255 else 0)).astype(np.uint8)
    if page.photometric == PHOTOMETRIC.MINISWHITE and "PhotometricInterpretation" in page.tags:
        return np.arange(2**page.bitspersample, dtype=np.promote_types(page.dtype, np.uint8))[::-1, None]
    return None


def _internal_mask(path: str, tiff: tifffile.TiffFile, page: Any) -> TiffReader | None:
    for level in (level for series in tiff.series for level in series.levels):
        if level.keyframe.is_mask and not page.is_mask and level.shape == (page.imagelength, page.imagewidth):
            return TiffReader(level, path)
    return None
