"""Open the arrays of an HDF5 file through h5py. Each array of two or more dimensions is a series, in order of name."""

import json
import os
from typing import Any

import numpy as np

from pipeline.base.errors import UserError
from pipeline.base.extras import require
from pipeline.sources.axes import array_axes
from pipeline.sources.paths import locate
from pipeline.sources.raster import Allocator, Raster, check_choice, level_grid
from pipeline.sources.readers.conventions import calibration, stated_nodata
from pipeline.sources.readers.handles import Handles


def open_raster(path: str, series: int, level: int) -> Raster:
    """The axes come from the dimensions' labels or ilastik's `axistags`, and the pixel size from `element_size_um`."""
    file, library = locate(path), require("h5py", f"reading {path}")
    handles = Handles(lambda: library.File(file, "r", locking=False), shared=True)  # h5py has a lock of its own
    names: list[str] = []

    def note(name: str, node: Any) -> None:
        if isinstance(node, library.Dataset) and node.ndim >= 2 and node.dtype.kind in "buif":
            names.append(name)

    with handles.take() as root:
        root.visititems(note)
        if not names:
            raise UserError(f"{path} holds no array of numbers with two or more dimensions")
        check_choice(path, "series", series, len(names))
        check_choice(path, "level", level, 1)
        array = root[name := sorted(names)[series]]
        shape, dtype, tile, attributes = array.shape, array.dtype, array.chunks, dict(array.attrs)
        labels = [dimension.label for dimension in array.dims]
        sources = [each.file_name for each in array.virtual_sources()] if array.is_virtual else []
        sources = [os.path.join(file.parent, each) for each in sources if each != "."]
        sources += [os.path.abspath(each) for each, *_ in array.external or ()]
    if missing := [source for source in sources if not os.path.exists(source)]:  # HDF5 would fill its part with zeros
        raise UserError(f"{path} keeps pixels in {missing[0]}, which does not exist")
    if "axistags" in attributes:
        labels = [axis["key"] for axis in json.loads(attributes["axistags"])["axes"]]
    axes, sizes = array_axes(labels, shape), np.ravel(attributes.get("element_size_um", ())).tolist()

    def read(selection: tuple[slice, ...], allocate: Allocator) -> tuple[np.ndarray, None]:
        with handles.take() as root:
            return root[name][selection], None

    return Raster(
        name=path,
        axes=axes,
        shape=shape,
        dtype=dtype,
        tile=tile or (1,) * len(shape),
        read=read,
        close=handles.close,
        files=tuple(dict.fromkeys((path, *sources))),
        series=len(names),
        series_names=tuple(sorted(names)),
        nodata=stated_nodata(attributes),
        calibration=calibration(attributes, axes, shape),
        **level_grid(dict(zip("xyz", reversed(sizes), strict=False)), {}),
    )
