"""Shapes, pixel sizes and channel names, from the metadata of the various kinds of TIFF."""

import re
from collections.abc import Iterator, Sequence
from typing import Any
from xml.etree import ElementTree

import tifffile

from pipeline.sources.raster import micrometres, scanned_sizes

_RESOLUTION_UNITS = {2: 25_400, 3: 1e4, 4: 1e3, 5: 1}  # in micrometres: inch, cm, mm, µm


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


def ome_pixels(tiff: tifffile.TiffFile, series: int) -> ElementTree.Element | None:
    """The OME-XML element that describes a series, if there is one."""
    if tiff.series[series].kind != "ome":
        return None
    return ElementTree.fromstring(tiff.ome_metadata).findall("{*}Image/{*}Pixels")[series]


def channel_names(page: Any, ome: ElementTree.Element | None) -> tuple[str, ...]:
    if ome is not None:
        return tuple(channel.get("Name", "") for channel in ome.findall("{*}Channel"))
    bands = ElementTree.fromstring(page.tags.valueof("GDAL_METADATA") or "<none/>")
    names = {item.get("sample"): item.text or "" for item in bands.findall("Item[@role='description']")}
    return tuple(names.get(str(sample), "") for sample in range(page.samplesperpixel)) if names else ()


def pixel_sizes(tiff: tifffile.TiffFile, page: Any, ome: ElementTree.Element | None) -> dict[str, float]:
    """Micrometres on level 0, along the axes for which the file gives them."""
    if ome is not None:
        keys = {axis: f"PhysicalSize{axis.upper()}" for axis in "zyx"}
        if sizes := _lengths({axis: (ome.get(key, 0), ome.get(f"{key}Unit", "µm")) for axis, key in keys.items()}):
            return sizes
    description = page.tags.valueof("ImageDescription", "")  # bytes, where tifffile finds no encoding that fits
    description = description.decode("latin-1") if isinstance(description, bytes) else str(description)
    if description.startswith("Aperio") and (size := re.search(r"\bMPP\s*=\s*(\d*[.,]?\d+)", description)):
        return _lengths(dict.fromkeys("yx", (size[1].replace(",", "."), "µm")))
    imagej = tiff.imagej_metadata or {}
    if {"axes", "scales", "units"} <= imagej.keys():  # as SCIFIO writes them
        axes, scales, units = (str(imagej[key]).lower().split(",") for key in ("axes", "scales", "units"))
        return _lengths({axis: stated for axis, *stated in zip(axes, scales, units, strict=False) if axis in "zyx"})
    if "XResolution" not in page.tags or not all(page.resolution):
        return {}
    scanned = scanned_sizes(page.resolution, _RESOLUTION_UNITS.get(page.resolutionunit, 0))
    unit = imagej.get("unit")
    if not micrometres(unit):
        return scanned
    x, y = page.resolution
    z = (imagej.get("spacing", 1), imagej.get("zunit", unit))  # ImageJ leaves out a spacing of 1
    return _lengths({"z": z, "y": (1 / y, imagej.get("yunit", unit)), "x": (1 / x, unit)}) | scanned


def _lengths(stated: dict[str, Any]) -> dict[str, float]:
    lengths = {axis: abs(float(size)) * (micrometres(unit) or 0) for axis, (size, unit) in stated.items()}
    return {axis: length for axis, length in lengths.items() if length > 0}
