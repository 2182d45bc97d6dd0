"""Open JPEG 2000, VRT and GDAL's other formats through rasterio.

Ours are faster, and decode JPEG alike everywhere, which GDAL's builds do not. This module loads rasterio, so a reader
imports it only for a file that is georeferenced or has side files.
"""

import dataclasses
import math
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import rasterio
from rasterio.errors import RasterioIOError

from pipeline.base.errors import UserError
from pipeline.sources.paths import is_remote, side_files
from pipeline.sources.placement.geodesy import map_grid
from pipeline.sources.raster import (
    HOST,
    Raster,
    check_choice,
    common_nodata,
    for_all_channels,
    level_grid,
)
from pipeline.sources.readers.assemble import by_tiles
from pipeline.sources.readers.conventions import axis_letter
from pipeline.sources.readers.errors import errors_named, reason
from pipeline.sources.readers.handles import Handles
from pipeline.store.urls import Url, in_bucket, url_of

# A variable of the environment overrides its setting here.
_SETTINGS = {
    "GDAL_ERROR_ON_LIBJPEG_WARNING": "TRUE",  # else a cut-off JPEG is filled with grey
    "GDAL_HTTP_MAX_RETRY": "3",
    "GDAL_HTTP_RETRY_DELAY": "0.5",
    "GDAL_HTTP_CONNECTTIMEOUT": "30",
    "GDAL_HTTP_LOW_SPEED_TIME": "60",
    "GDAL_NUM_THREADS": "1",  # tasks are parallel already
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",  # it then asks for each side file by name
}
# rasterio holds the GIL while it looks for side files or reads more of a header, which over a network stalls a worker.
_URL_SETTINGS = _SETTINGS | {"GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR", "GDAL_INGESTED_BYTES_AT_OPEN": "65536"}
_CACHE_BYTES = 2**28  # of decoded blocks in a process; GDAL's own limit is 5% of the machine's memory
_VRT_SIDE = 512
_OPENING = threading.Lock()  # `catch_warnings` is not safe on several threads
WEB = ("http://", "https://")
_FILE_SYSTEMS = {"s3": "/vsis3/", "gs": "/vsigs/", "az": "/vsiaz/", "abfs": "/vsiaz/", "abfss": "/vsiaz/"}
_S3_OPTIONS = {  # GDAL's name for each of obstore's settings
    "access_key_id": "AWS_ACCESS_KEY_ID",
    "secret_access_key": "AWS_SECRET_ACCESS_KEY",
    "session_token": "AWS_SESSION_TOKEN",
    "region": "AWS_REGION",
}


def open_raster(path: str, series: int, level: int) -> Raster:
    """Open a series. The subdatasets of a file that has no bands of its own are its series."""
    with Dataset(path) as top, top.take() as file:
        names = [] if file.count else file.subdatasets
    check_choice(path, "series", series, len(names) or 1)
    is_vrt = in_bucket(path) and path.lower().endswith(".vrt")  # its sources may have side files
    has_side_files = is_vrt or (is_remote(path) and bool(side_files(path)))
    dataset = Dataset(names[series] if names else path, name=path, has_side_files=has_side_files)
    with dataset.take() as file:
        dimensions = _band_dimensions(file)
    raster = dataset.raster(level, series=len(names) or 1, series_names=tuple(name.split(":")[-1] for name in names))
    return _split_bands(raster, dimensions) if any(axis != "c" and n > 1 for axis, n in dimensions) else raster


class _BucketSession(rasterio.session.Session):
    """Gives GDAL the endpoint and the credentials with which the other readers reach a bucket."""

    def __init__(self, url: Url) -> None:
        self._settings = url.bucket.settings()
        self._file_system = _file_system_of(url)

    def get_credential_options(self) -> dict[str, str]:
        settings = self._settings
        options = {option: settings[name] for name, option in _S3_OPTIONS.items() if name in settings}
        if settings.get("skip_signature"):
            options |= {f"{cloud}_NO_SIGN_REQUEST": "YES" for cloud in ("AWS", "GS", "AZURE")}
        if "endpoint" in settings:
            scheme, _, host = settings["endpoint"].rstrip("/").partition("://")
            options |= {"AWS_S3_ENDPOINT": host, "AWS_HTTPS": str(scheme == "https"), "AWS_VIRTUAL_HOSTING": "FALSE"}
        options["CPL_VSIL_CURL_NON_CACHED"] = self._file_system  # else it would never see an object change
        options["GDAL_HTTP_RETRY_CODES"] = "0,429,500,502,503,504"  # 0 stands for no answer
        return options | {"CPL_VSIL_CURL_CHUNK_SIZE": str(2**20)}


def _file_system_of(url: Url) -> str:
    """Spell a URL's bucket as GDAL does."""
    scheme, _, bucket = url.root.partition("://")
    return _FILE_SYSTEMS[scheme] + bucket.partition("@")[0]


class Dataset:
    """One image that GDAL reads, from any number of threads. It is opened for reading, so GDAL writes no side file."""

    def __init__(self, path: str, level: int = 0, name: str | None = None, has_side_files: bool = False) -> None:
        self.path = path
        self.name = name or path
        self._has_side_files = has_side_files or not is_remote(path)  # whether GDAL looks for any
        self._url = url_of(path) if in_bucket(path) else None
        self._options = {"overview_level": level - 1} if level else {}
        self._handles = Handles(self._open)
        self.close = self._handles.close
        _limit_cache()

    def __enter__(self) -> "Dataset":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Any:
        ignored = rasterio.errors.NotGeoreferencedWarning
        with _OPENING, warnings.catch_warnings(action="ignore", category=ignored):
            path = f"{_file_system_of(self._url)}/{self._url.key}" if self._url else self.path
            return rasterio.open(path, **self._options)

    @contextmanager
    def take(self) -> Iterator[Any]:
        """A rasterio dataset for the block."""
        defaults = _SETTINGS if self._has_side_files else _URL_SETTINGS
        settings = {key: value for key, value in defaults.items() if key not in os.environ}
        try:
            with rasterio.Env(self._url and _BucketSession(self._url), **settings), self._handles.take() as file:
                yield file
        except RasterioIOError as error:
            if self._url:  # GDAL does not tell a lost answer from a damaged file, so it is worth another try
                raise UserError(f"cannot read {self.name}: {reason(error)}") from ConnectionError()
            raise

    def _as_url(self, listed: str) -> str:
        """Turn GDAL's name of a file in this image's bucket into its URL."""
        if self._url and listed.startswith(root := f"{_file_system_of(self._url)}/"):
            return str(Url(self._url.root) / listed.removeprefix(root))
        return listed

    def read_mask(self, rows: slice, columns: slice) -> np.ndarray:
        """A window of the first band's mask, which is 0 where there is no data."""
        with self.take() as file:
            return file.read_masks(1, window=((rows.start, rows.stop), (columns.start, columns.stop)))

    def raster(self, level: int = 0, **fields: Any) -> Raster:
        """Open one level, with the axes cyx, or yx if there is one band."""
        with self.take() as file:
            if not file.count:
                raise UserError(f"{self.name} holds no raster band")
            levels = len(file.overviews(1)) + 1
            full = file.shape
            facts = _band_facts(file)
            placed = not file.transform.is_identity
            grid = map_grid(self.name, file.transform[:6], file.crs, full) if placed else None
            notes = grid.warnings if grid else _control_points_warnings(self.name, file)
            colours = [colour.name for colour in file.colorinterp]
            palette = _palette(file) if colours == ["palette"] else None
            files = [name for listed in file.files for name in plain_paths(self._as_url(listed))]
            if file.driver == "VRT" and os.path.isfile(self.path):
                files += vrt_sources(self.path, _check_opens)
        check_choice(self.name, "level", level, levels)
        if level:
            self.close()
        pixels = Dataset(self.path, level, self.name, self._has_side_files) if level else self
        with pixels.take() as file:
            bands = file.count
            (height, width) = file.shape
            dtype = np.result_type(*map(_dtype, file.dtypes))
            masked = [band for band in file.indexes if _has_mask(file, band)]
            # A VRT may resample or warp, with results that depend on the window, so it is read in fixed windows.
            side = _VRT_SIDE if file.driver == "VRT" else None
            tile = (side, side) if side else file.block_shapes[0]
            slow_tiles = file.driver.startswith("JP2") and not is_remote(self.name)
        first = int(bands == 1)
        shape = (bands, height, width)[first:]

        def read(selection: tuple[slice, ...]) -> tuple[np.ndarray, np.ndarray | None]:
            chosen, rows, columns = (slice(0, 1), *selection)[-3:]
            indexes = list(range(chosen.start + 1, chosen.stop + 1))
            window = (rows.start, rows.stop), (columns.start, columns.stop)
            with pixels.take() as file:
                groups = [indexes] if len(set(file.dtypes)) == 1 else [[band] for band in indexes]
                values = np.concatenate([file.read(group, window=window) for group in groups])
                present = file.read_masks(indexes, window=window) != 0 if masked else None
            if present is not None:
                present[[band not in masked for band in indexes]] = True
            return values, None if present is None else present[0] if first else present

        downsample = {"y": full[0] / height, "x": full[1] / width}
        return Raster(
            name=self.name,
            axes="cyx"[first:],
            shape=shape,
            dtype=dtype,
            tile=(bands, *tile)[first:],
            read=by_tiles(read, shape, dtype, (None, side, side)[first:]),
            close=pixels.close,
            files=tuple(dict.fromkeys((self.name, *files))),
            reader="gdal",
            warnings=notes,
            levels=levels,
            has_gaps=bool(masked),
            slow_tiles=slow_tiles,
            palette=palette,
            rgb=None if set(colours) == {"undefined"} else colours[:3] == ["red", "green", "blue"],
            **facts,
            **(grid.fields(downsample) if grid else level_grid({}, downsample) | {"averaged_levels": False}),
            **fields,
        )


def _band_facts(file: Any) -> dict[str, Any]:
    """The fields of `Raster` that describe the bands of a rasterio dataset."""
    colours = [colour.name for colour in file.colorinterp]
    return {
        "alpha": colours.index("alpha") if "alpha" in colours else None,
        "channel_names": tuple(name or "" for name in file.descriptions),
        "nodata": common_nodata(file.nodatavals),
        "bits": int(file.tags(1, ns="IMAGE_STRUCTURE").get("NBITS", 0)) or None,
        "calibration": tuple(zip(file.scales, file.offsets, strict=True)),
    }


def _band_dimensions(file: Any) -> list[tuple[str, int]]:
    """List the letter and length of each dimension of a netCDF variable that GDAL has laid out as bands."""
    tags = file.tags() if file.driver == "netCDF" else {}
    dimensions = []
    for name in filter(None, tags.get("NETCDF_DIM_EXTRA", "").strip("{}").split(",")):
        letter = axis_letter(tags.get(f"{name}#axis", name))
        if " since " in tags.get(f"{name}#units", ""):  # how the CF conventions mark time
            letter = "t"
        length = int(tags[f"NETCDF_DIM_{name}_DEF"].strip("{}").split(",")[0])
        dimensions.append((letter if letter in "tz" else "c", length))
    return dimensions


def _split_bands(raster: Raster, dimensions: list[tuple[str, int]]) -> Raster:
    """Give a raster of one netCDF variable the axes tzcyx, in place of GDAL's one axis of bands."""
    order = sorted(range(len(dimensions)), key=lambda a: "tzc".index(dimensions[a][0]))
    lengths = [math.prod(length for letter, length in dimensions if letter == axis) for axis in "tzc"]
    bands = np.arange(raster.shape[0]).reshape([length for _, length in dimensions]).transpose(order).reshape(lengths)
    shape = (*lengths, *raster.shape[1:])

    def read(selection: tuple[slice, ...]) -> tuple[np.ndarray, np.ndarray | None]:
        band = bands[selection[:3]].item()
        return raster.read((slice(band, band + 1), *selection[3:]), HOST)

    return dataclasses.replace(
        raster,
        axes="tzcyx",
        shape=shape,
        tile=(1, 1, 1, *raster.tile[1:]),
        read=by_tiles(read, shape, raster.dtype, (1, 1, 1, None, None)),
        rgb=False,
        channel_names=(),
        calibration=for_all_channels(*raster.calibration[0], shape),
    )


def _has_mask(file: Any, band: int) -> bool:
    """Whether a band has a mask other than its nodata or an alpha band, which `Image` applies itself."""
    flags = {flag.name for flag in file.mask_flag_enums[band - 1]}
    return not flags & {"all_valid", "alpha"} and flags != {"nodata"}


def _control_points_warnings(name: str, file: Any) -> tuple[str, ...]:
    """Warn of a rasterio dataset that is placed by control points or RPCs."""
    if not (file.gcps[0] or file.tags(ns="RPC")):
        return ()
    return (
        f"{name} is placed by ground control points or RPCs, which are not used, so the result has no place on the "
        "map: give it a grid with gdalwarp",
    )


def _dtype(name: str) -> np.dtype:
    return np.dtype("complex64" if name.startswith("complex_int") else name)


def _palette(file: Any) -> np.ndarray | None:
    if file.dtypes[0] not in ("uint8", "uint16"):
        return None
    return np.array([colour[:3] for _, colour in sorted(file.colormap(1).items())], np.uint8)


def _check_opens(path: str) -> None:
    with errors_named(path), Dataset(path) as dataset, dataset.take():
        pass


@cache
def _limit_cache() -> None:
    if "GDAL_CACHEMAX" not in os.environ:
        rasterio.env.set_gdal_config("GDAL_CACHEMAX", _CACHE_BYTES)


def plain_paths(listed: str) -> list[str]:
    """The URL or the local file behind one of GDAL's names, such as the archive that holds a member. Empty if none."""
    name = re.sub(r"^(/vsi(zip|tar|gzip|curl)/)+", "", listed)
    if is_remote(name):
        return [name] if listed in (name, f"/vsicurl/{name}") else []
    return [str(path) for path in (Path(name), *Path(name).parents) if path.is_file()][:1]


def vrt_sources(path: str, check_opens: Callable[[str], None], outer: tuple[str, ...] = ()) -> list[str]:
    """The sources of a local VRT, and of the VRTs among them. `outer` are the VRTs that hold this one.

    GDAL fills a missing or damaged source of an inner VRT with zeros, so each of those is given to `check_opens`.
    """
    found = []
    root = ElementTree.parse(path).getroot()
    is_raw = root.find("VRTRasterBand[@subClass='VRTRawRasterBand']") is not None
    elements = (*root.iter("SourceFilename"), *root.iter("SourceDataset"))
    for name, is_relative in dict.fromkeys((each.text or "", each.get("relativeToVRT") == "1") for each in elements):
        if name.startswith("/vsi") or re.match(r"\w\w+:", name):  # a URL, an archive's member or a subdataset
            quoted = re.search(r'"(.+)"', name)
            found += plain_paths(os.path.join(os.path.dirname(path), quoted[1]) if quoted else name)
            continue
        source = os.path.abspath(os.path.join(os.path.dirname(path), name) if is_relative else name)
        if not os.path.exists(source):
            raise UserError(f"{path} has the source {source}, which does not exist")
        if source in (*outer, path):
            raise UserError(f"{source} is its own source")
        found += [source, *side_files(source)]
        if source.lower().endswith(".vrt"):
            found += vrt_sources(source, check_opens, (*outer, path))
        elif outer and not is_raw:
            check_opens(source)
    return found
