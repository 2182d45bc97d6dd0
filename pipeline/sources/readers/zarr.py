"""Open Zarr arrays and OME-Zarr images through zarr-python."""

import dataclasses
import itertools
from typing import Any

import numpy as np
import zarr

from pipeline.base.errors import UserError
from pipeline.sources.raster import MICROMETRES, Allocator, Raster, array_raster, coarsened, guess_axes

_KINDS = {"channel": "c", "time": "t"}


def open_raster(path: str, series: int, level: int) -> Raster:
    try:
        raster = _open(path, zarr.open(path, mode="r"), series, level)
    except UserError:
        raise
    except ImportError as error:  # fsspec says which package serves the URL
        raise UserError(f"cannot read {path}: {error}") from error
    except FileNotFoundError as error:
        raise UserError(f"there is no Zarr store at {path}; folders and URLs are read only as Zarr") from error
    except Exception as error:  # bad metadata can fail anywhere, and each remote store has errors of its own
        raise UserError(f"cannot read {path} as a Zarr image: {error!r}") from error

    def read(selection: tuple[slice, ...], allocate: Allocator) -> tuple[np.ndarray, np.ndarray | None]:
        try:
            return raster.read(selection, allocate)
        except Exception as error:  # each codec has errors of its own
            place = ", ".join(f"{part.start}:{part.stop}" for part in selection)
            raise UserError(f"{path}: a chunk within [{place}] cannot be read: {error}") from error

    return dataclasses.replace(raster, read=read, files=(path,))


def _open(name: str, node: Any, series: int, level: int) -> Raster:
    if isinstance(node, zarr.Array):
        if series or level:
            raise UserError(f"{name} is a single array, so input.series and input.level must be 0")
        names = getattr(node.metadata, "dimension_names", None) or node.attrs.get("_ARRAY_DIMENSIONS") or ()
        axes = "".join(map(_letter, names))
        return array_raster(name, node, axes if {"y", "x"} <= set(axes) else guess_axes(node.shape))
    images = [(node, image) for image in _ome(node).get("multiscales", ())]
    if not images:  # bioformats2raw puts each series in a numbered group
        groups = itertools.takewhile(lambda group: group is not None, map(node.get, map(str, itertools.count())))
        images = [(group, image) for group in groups for image in _ome(group).get("multiscales", ())[:1]]
    if not images:
        raise UserError(f"{name} is a Zarr group with no OME-Zarr image: name one of the arrays or images in it")
    if series >= len(images):
        raise UserError(f"input.series is {series}, but {name} has {len(images)} series")
    return dataclasses.replace(_multiscale(name, *images[series], level), series=len(images))


def _multiscale(name: str, node: Any, image: dict[str, Any], level: int) -> Raster:
    if level >= len(image["datasets"]):
        raise UserError(f"input.level is {level}, but {name} has {len(image['datasets'])} levels")

    array = node[image["datasets"][level]["path"]]
    described = [axis if isinstance(axis, dict) else {"name": axis} for axis in image.get("axes", "tczyx")]
    axes = "".join(_KINDS.get(axis.get("type", ""), _letter(axis["name"])) for axis in described)
    (base, _), (scale, translation) = (_transform(image, at, len(axes)) for at in (0, level))
    if "coordinateTransformations" not in image["datasets"][level]:  # before version 0.4
        scale = np.divide(node[image["datasets"][0]["path"]].shape, array.shape)
    spatial = {axis: a for a, axis in enumerate(axes) if axis in "zyx"}
    unit = described[spatial["x"]].get("unit")
    unit = unit if unit in MICROMETRES else None
    ratio = {
        axis: MICROMETRES.get(described[a].get("unit", ""), 0) / MICROMETRES[unit] if unit else 1
        for axis, a in spatial.items()
    }
    channels = _ome(node).get("omero", {}).get("channels", [])
    colours = [str(channel.get("color", "")).upper() for channel in channels]
    downsample = {axis: float(scale[a] / base[a]) for axis, a in spatial.items()}
    own = node.attrs.get("seamfree", {})  # what `convert` keeps of its source
    return array_raster(
        name,
        array,
        axes,
        levels=len(image["datasets"]),
        rgb=own.get("rgb", colours == ["FF0000", "00FF00", "0000FF"] if colours else None),
        alpha=own.get("alpha"),
        channel_names=tuple(own.get("channel_names", (str(channel.get("label", "")) for channel in channels))),
        nodata=own.get("nodata"),
        crs=own.get("crs"),
        transform=own.get("transform") and coarsened(own["transform"], downsample),
        downsample=downsample,
        scale={axis: float(scale[a] * ratio[axis]) for axis, a in spatial.items() if ratio[axis]},
        translation={axis: float(translation[a] * ratio[axis]) for axis, a in spatial.items()},
        unit=unit,
    )


def _ome(group: Any) -> Any:
    return group.attrs.get("ome", group.attrs)


def _letter(name: str | None) -> str:
    name = str(name).lower()
    return name if name in tuple("tzcyx") else {"band": "c", **_KINDS}.get(name, "q")


def _transform(image: dict[str, Any], level: int, ndim: int) -> tuple[np.ndarray, np.ndarray]:
    """The scale and translation of a level: its own steps, then those of the whole image."""
    scale, translation = np.ones(ndim), np.zeros(ndim)
    for owner in (image["datasets"][level], image):
        for step in owner.get("coordinateTransformations") or ():
            scale = scale * step.get("scale", 1)
            translation = translation * step.get("scale", 1) + step.get("translation", 0)
    return scale, translation
