"""What GDAL adds to an image that one of our readers opens: its grid, bands and mask, and where need be its pixels."""

import dataclasses
import itertools
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from rasterio.errors import RasterioIOError

from pipeline.base.errors import UserError
from pipeline.sources.paths import is_remote, open_binary
from pipeline.sources.placement.geodesy import MapGrid
from pipeline.sources.raster import (
    HOST,
    Destination,
    Raster,
    ReadWindow,
    for_all_channels,
    level_grid,
)
from pipeline.sources.readers.assemble import with_mask
from pipeline.sources.readers.gdal import WEB, Dataset
from pipeline.sources.readers.tiff_metadata import GEO_TAGS
from pipeline.store.urls import in_bucket

_EMPTY_TILE = 2048


class GdalView:
    """An image as GDAL sees it. `beside` are its side files."""

    def __init__(self, path: str, beside: Sequence[str], stand_in: Any = None) -> None:
        """Open the image, or with `stand_in`, a page of the TIFF at `path`, a local copy of that page's metadata."""
        self._name = self._path = path
        self._beside = beside
        if stand_in is not None:
            folder = tempfile.mkdtemp(prefix="seamfree-")
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
            self._path = _write_stand_in(Path(folder), path, stand_in, beside)
        self.raster = self._dataset(0).raster()
        self.raster.close()

    @classmethod
    def of_tiff(cls, path: str, page: Any, beside: Sequence[str], decodes: bool) -> "GdalView":
        """Show GDAL one page of a TIFF. `decodes` says that GDAL must read its pixels too."""
        if in_bucket(path):  # GDAL's own requests are slower to recover, so it reads there only what it must
            is_reached = decodes or any(name.lower().endswith(".ovr") for name in beside)
        else:
            is_reached = not is_remote(path) or (path.startswith(WEB) and (decodes or not beside))
        if is_reached and page.offset == page.parent.pages.first.offset:
            try:
                return cls(path, beside)
            except RasterioIOError as error:  # GDAL lacks some codecs, such as JPEG 2000 within TIFF
                if decodes or (is_remote(path) and "codec" not in str(error)):
                    raise
        if decodes:
            raise UserError(f"only GDAL decodes {path}, and it reads neither that kind of URL nor that series")
        return cls(path, beside, page)

    def describe(self, raster: Raster, decode: bool = False, masked: bool = False) -> Raster:
        """Give our raster of the image GDAL's grid, bands, mask and count of levels.

        With `decode`, GDAL reads the pixels too. `masked` says that the raster applies the file's own mask already.
        """
        by_gdal = self.raster
        fields: dict[str, Any] = {
            "files": tuple(dict.fromkeys((*raster.files, *self._beside))),
            "levels": max(raster.levels, by_gdal.levels),
            "averaged_levels": by_gdal.levels <= raster.levels,
            "warnings": (*raster.warnings, *by_gdal.warnings),
        }
        fields |= _placed(raster, by_gdal) if by_gdal.transform else {}
        bands = [n for axis, n in zip(raster.axes, raster.shape, strict=True) if axis not in "yx" and n > 1]
        is_same = bands == list(by_gdal.shape[:-2])  # GDAL sees only the first page of a stack
        if is_same:
            fields |= {"alpha": by_gdal.alpha} if "s" in raster.axes else {}
            fields |= {"channel_names": by_gdal.channel_names} if any(by_gdal.channel_names) else {}
        if set(by_gdal.calibration) != {(1, 0)}:
            of_stack = for_all_channels(*by_gdal.calibration[0], raster.shape)
            fields["calibration"] = of_stack if bands and by_gdal.axes == "yx" else by_gdal.calibration
        if raster.nodata is None and (is_same or not isinstance(by_gdal.nodata, tuple)):
            fields["nodata"] = by_gdal.nodata
        has_own_mask = masked and not any(name.lower().endswith(".msk") for name in self._beside)
        if (decode and is_same) or (by_gdal.has_gaps and not has_own_mask):
            fields |= self._read_by_gdal(raster, decode and is_same)
        return dataclasses.replace(raster, **fields)

    def _dataset(self, level: int) -> Dataset:
        return Dataset(self._path, level, self._name, has_side_files=bool(self._beside))

    def _read_by_gdal(self, raster: Raster, decode: bool) -> dict[str, Any]:
        """Make the fields of a raster whose mask, or with `decode` whose pixels too, come from GDAL."""
        self._pixels = dataset = self._dataset(raster.level)
        by_gdal = dataset.raster()
        if by_gdal.shape[-2:] != tuple(raster.shape[raster.axes.index(axis)] for axis in "yx"):
            raise UserError(f"GDAL numbers the levels of {raster.name} in another order: set input.reader to gdal")
        read = _reordered(by_gdal, raster.axes) if decode else with_mask(raster.read, self._read_mask, raster.axes)
        return {"read": read, "close": dataset.close, "has_gaps": raster.has_gaps or by_gdal.has_gaps}

    def _read_mask(self, rows: slice, columns: slice) -> np.ndarray:
        """Read GDAL's mask. A reader that holds this method keeps a stand-in's folder from being deleted."""
        return self._pixels.read_mask(rows, columns)


def _write_stand_in(folder: Path, path: str, page: Any, beside: Sequence[str]) -> str:
    """Write a TIFF with a page's shape and GeoTIFF tags but no pixels, and copy the side files but for overviews."""
    name = Path(path).name if beside else "page.tif"
    samples = page.samplesperpixel
    unnamed = [tifffile.EXTRASAMPLE.UNSPECIFIED] * (samples - 1 - len(page.extrasamples))
    tifffile.imwrite(
        folder / name,
        itertools.repeat(b""),
        shape=(samples, page.imagelength, page.imagewidth)[samples == 1 :],
        dtype=page.dtype,
        byteorder=page.parent.byteorder,
        photometric="minisblack",
        planarconfig="separate" if samples > 1 else None,
        extrasamples=[*unnamed, *page.extrasamples],
        tile=(_EMPTY_TILE, _EMPTY_TILE),
        compression="zlib",
        metadata=None,
        extratags=[page.tags[code].astuple() for code in GEO_TAGS if code in page.tags],
    )
    for side_file in beside:
        if not side_file.lower().endswith(".ovr"):
            with open_binary(side_file) as source:
                (folder / Path(side_file).name).write_bytes(source.read())
    return str(folder / name)


def _placed(raster: Raster, by_gdal: Raster) -> dict[str, Any]:
    """GDAL's grid of level 0, for the raster's level. A grid with no unit leaves the raster's own pixel size."""
    assert by_gdal.transform is not None
    downsample = {"y": 1.0, "x": 1.0} | raster.downsample
    fields = MapGrid(by_gdal.transform, by_gdal.crs, ground=by_gdal.ground).fields(downsample)
    if by_gdal.unit or by_gdal.crs:
        return fields | level_grid(by_gdal.scale, downsample, "meter")
    return {key: fields[key] for key in ("transform", "averaged_levels")}


def _reordered(by_gdal: Raster, axes: str) -> ReadWindow:
    """GDAL's reader, whose bands come first, for a TIFF's axes."""

    def read(selection: tuple[slice, ...], into: Destination) -> tuple[np.ndarray, np.ndarray | None]:
        values, present = by_gdal.read((selection[-1], *selection[:-1]), HOST)
        return np.moveaxis(values, 0, -1), None if present is None else np.moveaxis(present, 0, -1)

    return by_gdal.read if axes.endswith("x") else read
