"""Where a GeoTIFF lies on the map."""

import logging
import math
from pathlib import Path
from typing import Any

from pipeline.base.errors import UserError
from pipeline.base.extras import require
from pipeline.sources.raster import coarsened

log = logging.getLogger(__name__)

_USER_DEFINED = 32767
_PROJECTED, _PIXEL_IS_POINT = 1, 2
_METRES = {9001: 1.0, 9002: 0.3048, 9003: 1200 / 3937}  # metre, foot and US survey foot, by EPSG code


def georeference(path: Path, page: Any, downsample: dict[str, float]) -> dict[str, Any]:
    """A raster's `crs` and `transform`, and its pixel size where the map's unit is a length."""
    keys = page.geotiff_tags or {}
    matrix, size, tie = (page.tags.valueof(f"Model{name}Tag") for name in ("Transformation", "PixelScale", "Tiepoint"))
    if size is not None and tie is not None:
        a, b, c, d, e, f = size[0], 0.0, tie[3] - tie[0] * size[0], 0.0, -size[1], tie[4] + tie[1] * size[1]
    elif matrix is not None:
        a, b, _, c, d, e, _, f = matrix[:8]
    else:
        return {}
    if not abs(a * e - b * d) > 0:
        return {}
    if keys.get("GTRasterTypeGeoKey") == _PIXEL_IS_POINT:
        c, f = c - (a + b) / 2, f - (d + e) / 2
    facts: dict[str, Any] = {"crs": _crs(path, keys), "transform": coarsened((a, b, c, d, e, f), downsample)}
    projected = keys.get("GTModelTypeGeoKey") == _PROJECTED
    if projected and (metres := _METRES.get(keys.get("ProjLinearUnitsGeoKey", 0))):
        facts |= {"sizes": {"y": math.hypot(b, e) * metres, "x": math.hypot(a, d) * metres}, "unit": "meter"}
    return facts


def _crs(path: Path, keys: dict[str, Any]) -> str | None:
    model = keys.get("GTModelTypeGeoKey")
    code = int(keys.get("ProjectedCSTypeGeoKey" if model == _PROJECTED else "GeographicTypeGeoKey", _USER_DEFINED))
    if model is None:
        return None
    if code != _USER_DEFINED and model != _USER_DEFINED:
        return f"EPSG:{code}"
    try:
        with require("rasterio", f"the CRS of {path}, which has no EPSG code,").open(path) as dataset:
            return dataset.crs.to_wkt() if dataset.crs else None
    except UserError as error:
        log.warning("%s; the result will have no CRS", error)
        return None
