"""Let GDAL say what a TIFF, PNG or JPEG means, while our own readers decode its pixels.

Ours are faster, need no extra, and decode JPEG alike everywhere, which GDAL's builds do not.
"""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.base.errors import UserError
from pipeline.base.extras import install_line, is_installed
from pipeline.sources.paths import is_remote, side_files
from pipeline.sources.raster import Allocator, Raster, ReadWindow, level_grid
from pipeline.sources.readers.assemble import with_mask
from pipeline.sources.readers.maps import MapGrid

if TYPE_CHECKING:
    from pipeline.sources.readers.gdal import Dataset

_GDAL_URLS = ("http://", "https://", "s3://", "gs://", "az://")


def gdal_can_open(path: str) -> bool:
    """Whether the geo extra is installed, and GDAL knows this kind of path."""
    return is_installed("rasterio") and (not is_remote(path) or path.startswith(_GDAL_URLS))


def unread_side_files(path: str) -> tuple[str, ...]:
    """The warning, if any, for an image that has side files and that GDAL has not opened."""
    if is_remote(path) or not (beside := side_files(path)):
        return ()
    names = ", ".join(Path(name).name for name in beside)
    why = (
        ": GDAL cannot open the image" if is_installed("rasterio") else f" without the geo extra: {install_line('geo')}"
    )
    return (f"{path} has the side file {names}, which is not read{why}",)


def described_by_gdal(raster: Raster, decode: bool = False, masked: bool = False) -> Raster | None:
    """The raster with GDAL's grid, bands, mask and count of levels. None if GDAL cannot open the file.

    With `decode`, GDAL reads the pixels too. `masked` says that the raster applies the file's own mask already.
    """
    from rasterio.errors import RasterioIOError

    from pipeline.sources.readers.gdal import Dataset

    path = raster.name
    try:
        theirs = Dataset(path).raster()
    except RasterioIOError as error:
        if is_remote(path) and "codec" not in str(error):  # the server's error must not pass for a lack of metadata
            raise
        return None  # GDAL lacks some codecs, such as JPEG 2000 within TIFF
    theirs.close()
    beside = [] if is_remote(path) else side_files(path)
    fields: dict[str, Any] = {
        "files": tuple(dict.fromkeys((*raster.files, *beside))),
        "levels": max(raster.levels, theirs.levels),
        "averaged_levels": theirs.levels <= raster.levels,
        "warnings": (*raster.warnings, *theirs.warnings),
    }
    fields |= _placed(raster, theirs) if theirs.transform else {}
    bands = [length for axis, length in zip(raster.axes, raster.shape, strict=True) if axis not in "yx" and length > 1]
    is_same = bands == list(theirs.shape[:-2])  # GDAL sees only the first page of a stack
    if is_same:
        fields |= {"alpha": theirs.alpha} if "s" in raster.axes else {}
        fields |= {"channel_names": theirs.channel_names} if any(theirs.channel_names) else {}
        fields |= {"calibration": theirs.calibration} if set(theirs.calibration) != {(1, 0)} else {}
    is_wide = isinstance(raster.nodata, int) and theirs.nodata in (None, float(raster.nodata))  # rasterio rounds it
    if not is_wide and (is_same or not isinstance(theirs.nodata, tuple)):
        fields["nodata"] = theirs.nodata
    has_own_mask = masked and not any(name.lower().endswith(".msk") for name in beside)
    if (decode and is_same) or (theirs.has_gaps and not has_own_mask):
        fields |= _read_by_gdal(raster, Dataset(path, raster.level), decode and is_same)
    return dataclasses.replace(raster, **fields)


def _read_by_gdal(raster: Raster, dataset: "Dataset", decode: bool) -> dict[str, Any]:
    """The fields of a raster whose mask, or with `decode` whose pixels too, come from GDAL's dataset of its level."""
    theirs = dataset.raster()
    if theirs.shape[-2:] != tuple(raster.shape[raster.axes.index(axis)] for axis in "yx"):
        raise UserError(f"GDAL numbers the levels of {raster.name} in another order: set input.reader to gdal")
    read = _reordered(theirs, raster.axes) if decode else with_mask(raster.read, dataset.read_mask, raster.axes)
    return {"read": read, "close": dataset.close, "has_gaps": raster.has_gaps or theirs.has_gaps}


def _placed(raster: Raster, theirs: Raster) -> dict[str, Any]:
    """GDAL's grid of level 0, for the raster's level. A grid with no unit leaves the raster's own pixel size."""
    assert theirs.transform is not None
    downsample = {"y": 1.0, "x": 1.0} | raster.downsample
    fields = MapGrid(theirs.transform, theirs.crs, ground=theirs.ground).fields(downsample)
    if theirs.unit or theirs.crs:
        return fields | level_grid(theirs.scale, downsample, "meter")
    return {key: fields[key] for key in ("transform", "averaged_levels")}


def _reordered(theirs: Raster, axes: str) -> ReadWindow:
    """GDAL's reader, whose bands come first, for a TIFF's axes."""

    def read(selection: tuple[slice, ...], allocate: Allocator) -> tuple[np.ndarray, np.ndarray | None]:
        values, present = theirs.read((selection[-1], *selection[:-1]), np.empty)
        return np.moveaxis(values, 0, -1), None if present is None else np.moveaxis(present, 0, -1)

    return theirs.read if axes.endswith("x") else read
