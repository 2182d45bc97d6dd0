"""GeoTIFF's tags: when to ask GDAL, and the little that is read from them if the geo extra is missing."""

import dataclasses
from typing import Any
from xml.etree import ElementTree

from pipeline.base.extras import install_line
from pipeline.sources.raster import Raster
from pipeline.sources.readers.maps import control_points_warning, map_grid

_TAGS = (33550, 33922, 34264, 34735, 42112, 42113, 50844)  # of the grid, the CRS, GDAL's metadata and nodata, and RPCs
_USER_DEFINED = 32767
_PROJECTED, _PIXEL_IS_POINT = 1, 2
_METRES = {9001: 1.0, 9002: 0.3048, 9003: 1200 / 3937}  # metre, foot and US survey foot, by EPSG code


def has_geo_tags(page: Any) -> bool:
    """Whether a page has a tag of GeoTIFF's or of GDAL's."""
    return any(code in page.tags for code in _TAGS)


def nodata_tag(page: Any) -> float | None:
    """The nodata value in GDAL's tag. Text with a #, as in `1.#QNAN`, is how old Windows programs write NaN."""
    text = (page.tags.valueof("GDAL_NODATA") or "").strip().replace(",", ".")
    try:
        return int(text) if text.lstrip("-").isdecimal() and len(text) > 15 else float(text)
    except ValueError:
        return float("nan") if "#" in text else None


def scale_warnings(name: str, page: Any) -> tuple[str, ...]:
    """The warning, if any, for a scale that programs read in two ways."""
    if (page.tags.valueof("ModelPixelScaleTag") or (0, 0))[1] >= 0:
        return ()
    return (
        f"{name} has a negative y scale. By the GeoTIFF standard its first row is then the southernmost, but GDAL and "
        "QGIS place it the other way up. The result follows them, so that it lies on the input there",
    )


def described_by_tags(raster: Raster, page: Any) -> Raster:
    """The raster with the grid, EPSG code and band names of a page of level 0."""
    keys, fields = page.geotiff_tags or {}, _band_facts(page)
    warnings: list[str] = []
    model = keys.get("GTModelTypeGeoKey")
    code = int(keys.get("ProjectedCSTypeGeoKey" if model == _PROJECTED else "GeographicTypeGeoKey", _USER_DEFINED))
    crs = f"EPSG:{code}" if model is not None and _USER_DEFINED not in (code, model) else None
    metres = _METRES.get(keys.get("ProjLinearUnitsGeoKey", 0)) if model == _PROJECTED else None
    transform = _transform(page, keys)
    if grid := transform and map_grid(raster.name, transform, crs, (page.imagelength, page.imagewidth), metres):
        fields |= grid.fields(raster.downsample)
        warnings += grid.warnings
        needs = f"needs the geo extra: {install_line('geo')}"
        if model is not None and crs is None:
            warnings.append(f"the CRS of {raster.name} has no EPSG code, so the result will have none. It {needs}")
        elif metres not in (None, 1):
            warnings.append(f"{raster.name} is in feet, and to check that its CRS {crs} is too {needs}")
    elif "ModelTiepointTag" in page.tags or "RPCCoefficientTag" in page.tags:
        warnings.append(control_points_warning(raster.name))
    return dataclasses.replace(raster, warnings=(*raster.warnings, *warnings), **fields)


def _transform(page: Any, keys: dict[str, Any]) -> tuple[float, ...] | None:
    matrix, size, tie = (page.tags.valueof(f"Model{name}Tag") for name in ("Transformation", "PixelScale", "Tiepoint"))
    if size is not None and tie is not None:
        a, b, d, e = size[0], 0.0, 0.0, -abs(size[1])
        c, f = tie[3] - tie[0] * a, tie[4] - tie[1] * e
    elif matrix is not None:
        a, b, _, c, d, e, _, f = matrix[:8]
    else:
        return None
    if keys.get("GTRasterTypeGeoKey") == _PIXEL_IS_POINT:
        c, f = c - (a + b) / 2, f - (d + e) / 2
    return a, b, c, d, e, f


def _band_facts(page: Any) -> dict[str, Any]:
    items = ElementTree.fromstring(page.tags.valueof("GDAL_METADATA") or "<none/>")
    found = {(item.get("role"), item.get("sample")): item.text or "" for item in items.findall("Item[@role]")}
    samples = list(map(str, range(page.samplesperpixel)))
    names = tuple(found.get(("description", sample), "") for sample in samples)
    calibration = tuple((float(found.get(("scale", s), 1)), float(found.get(("offset", s), 0))) for s in samples)
    return {"calibration": calibration} | ({"channel_names": names} if any(names) else {})
