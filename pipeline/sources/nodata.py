"""Which values are nodata."""

import numpy as np

_EPSILON = float(np.finfo(np.float32).eps)


def is_data(values: np.ndarray, nodata: float | None) -> np.ndarray:
    """Where the values of one channel differ from its nodata value.

    Files store that value as text, often rounded, so floats are compared with GDAL's tolerance. As in GDAL, the sum may
    overflow, which makes `-3.40282e+38` match the lowest float32.
    """
    if nodata is None:
        return np.ones(values.shape, bool)
    if values.dtype.kind != "f":
        return values != (int(nodata) if nodata % 1 == 0 else nodata)  # a Python int is compared exactly
    if nodata == 0:
        return values != 0
    with np.errstate(over="ignore", invalid="ignore"):
        largest = np.finfo(values.dtype).max
        fill = values.dtype.type(nodata)
        if abs(nodata) / 1.00001 <= float(largest):  # the text may have been rounded to just past the type's range
            fill = fill.clip(-largest, largest)
        return (values != fill) & ~(np.abs(values - fill) < _EPSILON * np.abs(values + fill) * 2)
