"""Open TIFF, BigTIFF, SVS and OME-TIFF through tifffile."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tifffile

from pipeline.errors import UserError
from pipeline.sources.raster import Raster, micrometres
from pipeline.sources.tiff_reader import TiffReader


def open_tiff(path: Path, series: int, level: int) -> Raster:
    with _faults_as_errors(path), tifffile.TiffFile(path) as tiff:
        if series >= len(tiff.series):
            raise UserError(f"input.series is {series}, but {path} has {len(tiff.series)} series")
        levels = tiff.series[series].levels
        if level >= len(levels):
            raise UserError(f"input.level is {level}, but {path} has {len(levels)} levels")
        _check_whole(tiff, levels)
        chosen, base = levels[level], levels[0]
        page = base.keyframe
        axes = "".join(axis if axis in "tzcyxs" else "q" for axis in chosen.axes.lower())
        downsample = {axis: base.sizes.get(axis.upper(), 1) / chosen.sizes.get(axis.upper(), 1) for axis in "zyx"}
        ome = _ome_pixels(tiff, series)
        sizes = _pixel_sizes(tiff, page, ome)
        scale = {axis: size * downsample[axis] for axis, size in sizes.items()}
        reader = TiffReader(chosen)
        extras = list(enumerate(page.extrasamples, page.samplesperpixel - len(page.extrasamples)))
        return Raster(
            name=str(path),
            axes=axes,
            shape=tuple(chosen.shape),
            dtype=chosen.dtype,
            tile=reader.tile,
            read=reader.read,
            rgb=page.photometric.name in ("RGB", "YCBCR") and "c" not in axes,
            alpha=next((sample for sample, kind in extras if kind != tifffile.EXTRASAMPLE.UNSPECIFIED), None),
            channel_names=tuple(str(channel.get("Name", "")) for channel in ome.get("Channel", ()) if "c" in axes),
            nodata=float(page.nodata) if "GDAL_NODATA" in page.tags else None,
            downsample=downsample,
            scale=scale,
            translation={axis: (factor - 1) / 2 * sizes.get(axis, 1) for axis, factor in downsample.items()},
            unit="micrometer" if sizes else None,
        )


@contextmanager
def _faults_as_errors(path: Path) -> Iterator[None]:
    """tifffile logs a broken chain of pages and goes on with the rest, which would pass a cut-off stack as whole."""
    faults: list[str] = []
    thread = threading.get_ident()

    def keep(record: logging.LogRecord) -> bool:
        if record.thread == thread and record.levelno >= logging.ERROR:
            faults.append(record.getMessage().rpartition("> ")[2])
        return record.thread != thread

    logger = logging.getLogger("tifffile")
    logger.addFilter(keep)
    try:
        yield
    except UserError:
        if not faults:
            raise
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}") from error
    except Exception as error:  # a damaged header can fail anywhere in the parser
        raise UserError(f"{path} is damaged, or not an image that seamfree reads: {error}") from error
    finally:
        logger.removeFilter(keep)
    if faults:
        raise UserError(f"{path} is damaged or cut off: {faults[0]}")


def _check_whole(tiff: tifffile.TiffFile, levels: list[Any]) -> None:
    for page in (tiff.pages[-1], *(level.keyframe for level in levels), *(level.pages[-1] for level in levels)):
        if page is not None:
            path = page.parent.filehandle.path
            end = max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=False)), default=0)
            if end > os.path.getsize(path):
                raise UserError(
                    f"{path} is cut off: it has {os.path.getsize(path):,} bytes, and its pixels end at {end:,}"
                )


def _ome_pixels(tiff: tifffile.TiffFile, series: int) -> dict[str, Any]:
    """The OME-XML element that describes a series, if there is one."""
    if tiff.series[series].kind != "ome":
        return {}
    images = tifffile.xml2dict(tiff.ome_metadata or "")["OME"]["Image"]
    pixels = (images if isinstance(images, list) else [images])[series]["Pixels"]
    channels = pixels.get("Channel", [])
    return pixels | {"Channel": channels if isinstance(channels, list) else [channels]}


def _pixel_sizes(tiff: tifffile.TiffFile, page: tifffile.TiffPage, ome: dict[str, Any]) -> dict[str, float]:
    """Micrometres on level 0, along the axes for which the file gives them."""
    if ome:
        stated = {
            a: (ome.get(f"PhysicalSize{a.upper()}"), ome.get(f"PhysicalSize{a.upper()}Unit", "µm")) for a in "zyx"
        }
        return {a: float(size) * length for a, (size, unit) in stated.items() if size and (length := micrometres(unit))}
    if page.is_svs:
        size = tifffile.tifffile.svs_description_metadata(page.description).get("MPP")
        return dict.fromkeys("yx", float(size)) if isinstance(size, int | float) and size > 0 else {}
    if "XResolution" not in page.tags or not all(page.resolution):
        return {}
    per_unit = dict(zip("xy", page.resolution, strict=True))
    imagej = tiff.imagej_metadata or {}
    if length := micrometres(imagej.get("unit")):
        depth = {"z": imagej.get("spacing", 1) * (micrometres(imagej.get("zunit")) or length)}
        return {axis: length / count for axis, count in per_unit.items()} | depth
    # Under 1,500 pixels to the inch, a resolution is that of a screen or printer.
    length = {"INCH": 25_400, "CENTIMETER": 1e4, "MILLIMETER": 1e3, "MICROMETER": 1}.get(page.resolutionunit.name, 0)
    sizes = {axis: length / count for axis, count in per_unit.items()}
    return sizes if 0 < sizes["x"] < 25_400 / 1500 else {}
