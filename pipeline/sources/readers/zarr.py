"""Open OME-Zarr images, and plain Zarr arrays as xarray and GDAL write them, through zarr-python."""

import dataclasses
import itertools
import math
import os
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import RangeByteRequest, SuffixByteRequest

from pipeline.base.errors import RunError, SetupError, UserError
from pipeline.config.units import unit_name
from pipeline.sources.paths import is_remote
from pipeline.sources.placement.geodesy import map_grid
from pipeline.sources.raster import Destination, Raster, array_raster, check_choice, coarsened
from pipeline.sources.readers.conventions import (
    array_axes,
    axis_letter,
    calibration,
    stated_nodata,
    step_and_edge,
    unit_length,
)
from pipeline.sources.readers.zarr_shards import with_own_reading
from pipeline.store.bucket import store_at
from pipeline.store.urls import in_bucket
from pipeline.store.zarr_store import ZarrStore

_KINDS = {"channel": "c", "time": "t"}

_HIGHEST_SENTINEL = -999  # fills such as -9999 and -32768 are chosen because no measurement has them


class _RemoteStore(zarr.storage.FsspecStore):
    """A store at a URL. It refuses a server that sends a whole shard when it is asked for a part."""

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        found = await super().get(key, prototype, byte_range)
        asked = math.inf
        if isinstance(byte_range, RangeByteRequest):
            asked = byte_range.end - byte_range.start
        elif isinstance(byte_range, SuffixByteRequest):
            asked = byte_range.suffix
        if found is not None and len(found) > asked:
            raise ValueError("the server ignores range requests, which shards need: use another server, or download it")
        return found


def store_for(path: str) -> Any:
    """Give what zarr-python opens for a path or a URL."""
    if in_bucket(path):
        return ZarrStore(store_at(path))
    return _RemoteStore.from_url(path, read_only=True) if is_remote(path) else path


def open_raster(path: str, series: int, level: int) -> Raster:
    try:
        raster = _open(path, zarr.open(store_for(path), mode="r"), series, level)
    except (UserError, RunError):
        raise
    except ImportError as error:  # fsspec says which package serves the URL
        raise UserError(f"cannot read {path}: {error}") from error
    except FileNotFoundError as error:
        advice = "" if "://" in path else ", and no plane of a stack. If it holds a file for each band, set input.bands"
        raise UserError(f"there is no Zarr store at {path}{advice}") from error
    except Exception as error:  # bad metadata can fail anywhere, and each remote store has errors of its own
        raise UserError(f"cannot read {path} as a Zarr image: {error!r}") from error

    def read(selection: tuple[slice, ...], into: Destination) -> tuple[np.ndarray, np.ndarray | None]:
        try:
            return raster.read(selection, into)
        except (RunError, SetupError):
            raise
        except Exception as error:  # each codec has errors of its own
            place = ", ".join(f"{part.start}:{part.stop}" for part in selection)
            raise UserError(f"{path}: a chunk within [{place}] cannot be read: {error}") from error

    return dataclasses.replace(raster, read=read, files=(path, *raster.files))


def _open(name: str, node: Any, series: int, level: int) -> Raster:
    if isinstance(node, zarr.Array):
        if series or level:
            raise UserError(f"{name} is a single array, so input.series and input.level must be 0")
        return plain_array(name, node)
    if "plate" in _ome(node):
        well = _ome(node)["plate"]["wells"][0]["path"]
        raise UserError(f"{name} is a plate, which runs as a batch. Here, name one field, such as {name}/{well}/0")
    images = [(node, image) for image in _ome(node).get("multiscales", ())]
    if not images:  # bioformats2raw puts each series in a numbered group
        groups = itertools.takewhile(lambda group: group is not None, map(node.get, map(str, itertools.count())))
        images = [(group, image) for group in groups for image in _ome(group).get("multiscales", ())[:1]]
    if not images and len(arrays := [key for key, array in node.arrays() if array.ndim > 1]) == 1:  # as GDAL writes
        return _open(f"{name.rstrip('/')}/{arrays[0]}", node[arrays[0]], series, level)
    if not images:
        raise UserError(f"{name} is a Zarr group with no OME-Zarr image: name one of the arrays or images in it")
    check_choice(name, "series", series, len(images))
    return dataclasses.replace(_multiscale(name, *images[series], level), series=len(images))


def _multiscale(name: str, node: Any, image: dict[str, Any], level: int) -> Raster:
    check_choice(name, "level", level, len(image["datasets"]))

    array = node[image["datasets"][level]["path"]]
    described = [axis if isinstance(axis, dict) else {"name": axis} for axis in image.get("axes", "tczyx")]
    axes = _axes(name, described)
    (base, _), (scale, translation) = (_transform(image, at, len(axes)) for at in (0, level))
    if "coordinateTransformations" not in image["datasets"][level]:  # before version 0.4
        scale = np.divide(node[image["datasets"][0]["path"]].shape, array.shape)
    spatial = {axis: a for a, axis in enumerate(axes) if axis in "zyx"}
    stated = described[spatial["x"]].get("unit")
    unit = unit_name(stated) or ("micrometer" if unit_length(stated) else None)
    per_unit = unit_length(unit)
    ratio = {
        axis: (unit_length(described[a].get("unit")) or 0) / per_unit if per_unit else 1 for axis, a in spatial.items()
    }
    channels = _ome(node).get("omero", {}).get("channels", [])
    colours = [str(channel.get("color", "")).upper() for channel in channels]
    downsample = {axis: float(scale[a] / base[a]) for axis, a in spatial.items()}
    own = node.attrs.get("seamfree", {})  # what `convert` keeps of its source
    raster = array_raster(
        name,
        array,
        axes,
        warnings=(f"{name} has the unit {stated!r}, which is not known: set input.pixel_size",)
        if stated and not unit
        else (),
        levels=len(image["datasets"]),
        averaged_levels=not own,  # `convert` samples them
        rgb=own.get("rgb", colours == ["FF0000", "00FF00", "0000FF"] if colours else None),
        alpha=own.get("alpha"),
        channel_names=tuple(own.get("channel_names", (str(channel.get("label", "")) for channel in channels))),
        nodata=tuple(nodata) if isinstance(nodata := own.get("nodata"), list) else nodata,
        channel_aliases=tuple(own.get("channel_aliases", ())),
        bits=own.get("bits"),
        calibration=tuple(map(tuple, own.get("calibration") or ())) or calibration(array.attrs, array.shape),
        ground=own.get("ground_size") and tuple(own["ground_size"]),
        crs=own.get("crs"),
        transform=own.get("transform") and coarsened(own["transform"], downsample),
        downsample=downsample,
        scale={axis: float(scale[a] * ratio[axis]) for axis, a in spatial.items() if ratio[axis]},
        translation={axis: float(translation[a] * ratio[axis]) for axis, a in spatial.items()},
        unit=unit,
    )
    return with_own_reading(raster, array)


def _axes(name: str, described: list[dict[str, Any]]) -> str:
    """Give each axis its letter. Unless the axes of space are called y and x, their order makes them z, y and x."""
    letters = [_KINDS.get(axis.get("type", ""), axis_letter(axis["name"])) for axis in described]
    if {"y", "x"} <= set(letters):
        return "".join(letters)
    space = [a for a, axis in enumerate(described) if axis.get("type") == "space"]
    space = space or [a for a, letter in enumerate(letters) if letter not in "tc"]
    if not 2 <= len(space) <= 3:
        raise UserError(f"{name} has {len(space)} axes of space, but an image has two or three")
    for a, letter in zip(space, "zyx"[-len(space) :], strict=True):
        letters[a] = letter
    return "".join(letters)


def _ome(group: Any) -> Any:
    return group.attrs.get("ome", group.attrs)


def _transform(image: dict[str, Any], level: int, ndim: int) -> tuple[np.ndarray, np.ndarray]:
    """The scale and translation of a level: its own steps, then those of the whole image."""
    scale, translation = np.ones(ndim), np.zeros(ndim)
    for owner in (image["datasets"][level], image):
        for step in owner.get("coordinateTransformations") or ():
            scale = scale * step.get("scale", 1)
            translation = translation * step.get("scale", 1) + step.get("translation", 0)
    return scale, translation


def plain_array(path: str, array: Any) -> Raster:
    """The raster of one array. Its CRS and coordinates may be in arrays beside it, which are then its `files`."""
    attributes = dict(array.attrs)
    folder = os.path.dirname(path.rstrip("/")) or "."
    names = getattr(array.metadata, "dimension_names", None) or attributes.get("_ARRAY_DIMENSIONS") or ()
    axes = array_axes(names, array.shape)
    files = []

    def beside(name: str) -> Any:
        found = zarr.open_array(store_for(f"{folder}/{name}"), mode="r")
        files.append(f"{folder}/{name}")
        return found

    fields: dict[str, Any] = {}
    crs = attributes.get("_CRS", {}).get("wkt")
    try:
        if not crs and "grid_mapping" in attributes:
            mapping = beside(attributes["grid_mapping"]).attrs
            crs = mapping.get("crs_wkt") or mapping.get("spatial_ref")
        if crs and len(names) == len(axes) > 1:
            rows, columns = (beside(names[axes.index(axis)])[:].astype(float) for axis in "yx")
            (a, c), (e, f) = step_and_edge(columns), step_and_edge(rows)
            if grid := map_grid(path, (a, 0, c, 0, e, f), crs, (len(rows), len(columns))):
                fields = grid.fields({"y": 1.0, "x": 1.0}) | {"warnings": grid.warnings}
    except FileNotFoundError:
        fields = {}
    if (crs or "grid_mapping" in attributes) and not fields:
        fields["warnings"] = (f"{path} names a CRS, but has no evenly spaced coordinates beside it: it gets no grid",)
    nodata = stated_nodata(attributes)
    return array_raster(
        path,
        array,
        axes,
        files=tuple(files),
        nodata=_fill_as_nodata(array, bool(names), bool(crs)) if nodata is None else nodata,
        calibration=calibration(attributes, array.shape),
        **fields,
    )


def _fill_as_nodata(array: Any, has_names: bool, has_crs: bool) -> float | None:
    """Give `fill_value` where it is nodata: as GDAL writes it, as xarray does in Zarr 2, or if it is a sentinel.

    Elsewhere it is only the value of the chunks that were not written, such as a white background.
    """
    if array.fill_value is None or array.dtype.kind not in "uif":
        return None
    fill = np.array(array.fill_value).item()
    if array.metadata.zarr_format == 2:
        is_nodata = has_crs if fill == 0 else has_names or fill < 0
    else:
        is_nodata = fill <= _HIGHEST_SENTINEL or (fill != 0 and "_CRS" in array.attrs)
    return fill if is_nodata else None
