"""Shapes, pixel sizes, channel names and warnings, from the metadata of the various kinds of TIFF."""

import re
from collections.abc import Iterator, Sequence
from typing import Any
from xml.etree import ElementTree

import tifffile

from pipeline.base.extras import install_line, is_installed
from pipeline.config.units import micrometres
from pipeline.sources.raster import orientation_warnings, scanned_sizes

_RESOLUTION_UNITS = {2: 25_400, 3: 1e4, 4: 1e3, 5: 1}  # in micrometres: inch, cm, mm, µm
_AUXILIARY = re.compile(r"(label|macro|map|overview|thumbnail)( image)?", re.IGNORECASE)


def claimed_shapes(tiff: tifffile.TiffFile) -> Iterator[Sequence[int]]:
    """What the headers claim, to be checked before tifffile lists a page for each plane."""
    page = tiff.pages.first
    yield page.imagedepth, page.imagelength, page.imagewidth
    if page.is_imagej:
        yield int(tiff.imagej_metadata.get("images", 1)), page.imagelength, page.imagewidth
    if page.is_ome:
        for pixels in ElementTree.fromstring(tiff.ome_metadata).findall("{*}Image/{*}Pixels"):
            t, c, z, y, x = (int(pixels.get(f"Size{axis}", 1)) for axis in "TCZYX")
            yield from ((z, y, x), (t * c * z, 1, 1))
    if shape := re.search(r'"shape": \[([\d, ]+)\]', page.shaped_description or ""):
        yield [int(length) for length in shape[1].split(",")]


def is_for_openslide(page: Any) -> bool:
    """Whether a first page is Leica's, Philips's, Ventana's or Trestle's. OpenSlide knows their geometry."""
    return page.is_scn or page.is_philips or page.is_bif or page.software.startswith("MedScan")


def is_auxiliary(series: Any) -> bool:
    """Whether a series is a slide's label or photograph, a mask or a reduced copy."""
    return bool(series.keyframe.is_mask or series.keyframe.is_reduced or _AUXILIARY.fullmatch(series.name or ""))


def warnings(path: str, tiff: tifffile.TiffFile, page: Any) -> Iterator[str]:
    """What the tags say that is not applied."""
    yield from orientation_warnings(path, page.tags.valueof("Orientation", 1))
    if is_for_openslide(tiff.pages.first) and not is_installed("openslide"):
        yield f"{path} is read as a plain TIFF. To read it as a slide needs the slides extra: {install_line('slides')}"


def channel_names(series: Any) -> tuple[str, ...]:
    """The names in a QPTIFF, where each channel's page has XML of its own."""
    if series.kind != "qpi" or not series.axes.startswith("C"):
        return ()
    return tuple(ElementTree.fromstring(page.aspage().description).findtext("Name", "") for page in series.pages)


def imagej_calibration(tiff: tifffile.TiffFile) -> tuple[float, float] | None:
    """The (scale, offset) of ImageJ's calibration of values, if that is a straight line."""
    imagej = tiff.imagej_metadata or {}
    return (float(imagej.get("c1", 1)), float(imagej.get("c0", 0))) if imagej.get("cf") == 0 else None


def pixel_sizes(tiff: tifffile.TiffFile, page: Any) -> dict[str, float]:
    """Micrometres on level 0, along the axes for which the tags give them."""
    description = page.tags.valueof("ImageDescription", "")  # bytes, where tifffile finds no encoding that fits
    description = description.decode("latin-1") if isinstance(description, bytes) else str(description)
    if description.startswith("Aperio") and (size := re.search(r"\bMPP\s*=\s*(\d*[.,]?\d+)", description)):
        return in_micrometres(dict.fromkeys("yx", (size[1].replace(",", "."), "µm")))
    imagej = tiff.imagej_metadata or {}
    if {"axes", "scales", "units"} <= imagej.keys():  # as SCIFIO writes them
        axes, scales, units = (str(imagej[key]).lower().split(",") for key in ("axes", "scales", "units"))
        return in_micrometres(
            {axis: stated for axis, *stated in zip(axes, scales, units, strict=False) if axis in "zyx"}
        )
    if "XResolution" not in page.tags or not all(page.resolution):
        return {}
    scanned = scanned_sizes(page.resolution, _RESOLUTION_UNITS.get(page.resolutionunit, 0))
    unit = imagej.get("unit")
    if not micrometres(unit):
        return scanned
    x, y = page.resolution
    z = (imagej.get("spacing", 1), imagej.get("zunit", unit))  # ImageJ leaves out a spacing of 1
    return in_micrometres({"z": z, "y": (1 / y, imagej.get("yunit", unit)), "x": (1 / x, unit)}) | scanned


def in_micrometres(stated: dict[str, Any]) -> dict[str, float]:
    """Pairs of a length and its unit, by axis, as micrometres. Those that are 0 or have no known unit are left out."""
    lengths = {axis: abs(float(size)) * (micrometres(unit) or 0) for axis, (size, unit) in stated.items()}
    return {axis: length for axis, length in lengths.items() if length > 0}
