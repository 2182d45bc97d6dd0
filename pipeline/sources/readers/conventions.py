"""The attributes with which netCDF's CF conventions, xarray and GDAL describe an array in Zarr or HDF5."""

import base64
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.base.limits import MAX_CHANNELS


def stated_nodata(attributes: Mapping[str, Any]) -> float | None:
    """The nodata value that an array's attributes give, if any."""
    for key in ("_FillValue", "missing_value", "nodata"):
        if (value := attributes.get(key)) is None:
            continue
        if isinstance(value, str) and value.endswith("="):  # xarray's spelling of a float in Zarr 3
            return struct.unpack("<d", base64.b64decode(value))[0]
        number = np.ravel(value)[0].item()
        return number if isinstance(number, int) else float(number)
    return None


def calibration(attributes: Mapping[str, Any], axes: str, shape: tuple[int, ...]) -> tuple[tuple[float, float], ...]:
    """`Raster.calibration`: the array's scale and offset, for each channel."""
    scale, offset = (float(np.ravel(attributes.get(*pair))[0]) for pair in (("scale_factor", 1), ("add_offset", 0)))
    return ((scale, offset),) * min(dict(zip(axes, shape, strict=True)).get("c", 1), MAX_CHANNELS)
