"""The JSON of an OME-Zarr image: version 0.4 on Zarr 2, or 0.5 on sharded Zarr 3."""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from pipeline.results.omezarr import LayerWriter, Level


def metadata_files(layer: "LayerWriter") -> dict[str, Any]:
    """A layer's JSON documents by file name. The group's comes last, so that no viewer opens an incomplete image."""
    name = ".zarray" if layer.version == "0.4" else "zarr.json"
    files = {f"{number}/{name}": _array_metadata(layer, level) for number, level in enumerate(layer.levels)}
    if layer.version == "0.4":
        return files | {".zattrs": _ome_metadata(layer, {"version": "0.4"}), ".zgroup": {"zarr_format": 2}}
    attributes = {"ome": {"version": "0.5", **_ome_metadata(layer, {})}}
    return files | {"zarr.json": {"zarr_format": 3, "node_type": "group", "attributes": attributes}}


def _array_metadata(layer: "LayerWriter", level: "Level") -> dict[str, Any]:
    shape, tile = layer.per_axis(level.shape, layer.channels), layer.per_axis(level.tile, 1)
    if layer.version == "0.4":
        blosc = {"id": "blosc", "cname": "zstd", "clevel": 1, "shuffle": 0, "blocksize": 0}
        layout = {"order": "C", "dimension_separator": "/", "compressor": blosc, "filters": None}
        return {
            "zarr_format": 2,
            "shape": shape,
            "chunks": tile,
            "dtype": np.dtype(layer.dtype).str,
            "fill_value": 0,
            **layout,
        }
    little = {"name": "bytes", "configuration": {"endian": "little"}}
    sharding = {
        "chunk_shape": tile,
        "codecs": [little, {"name": "zstd", "configuration": {"level": 1, "checksum": False}}],
        "index_codecs": [little, {"name": "crc32c"}],
        "index_location": "end",
    }
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": layer.dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": layer.per_axis(level.shard, 1)}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": 0,
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        "dimension_names": layer.per_axis(layer.image.axes, "c"),
    }


def _ome_metadata(layer: "LayerWriter", version: dict[str, str]) -> dict[str, Any]:
    image = layer.image
    unit = {"unit": image.unit} if image.unit else {}
    axes = layer.per_axis(
        [{"name": axis, "type": "space", **unit} for axis in image.axes], {"name": "c", "type": "channel"}
    )
    datasets = []
    for number, level in enumerate(layer.levels):
        scale = [size * step for size, step in zip(image.scale, level.step[-image.ndim :], strict=True)]
        # Every level's first pixel is level 0's, so all have one translation.
        transforms = [
            {"type": "scale", "scale": layer.per_axis(scale, 1.0)},
            {"type": "translation", "translation": layer.per_axis(image.translation, 0.0)},
        ]
        datasets.append({"path": str(number), "coordinateTransformations": transforms})
    name = layer.path.name.partition(".")[0]
    metadata: dict[str, Any] = {"multiscales": [{**version, "name": name, "axes": axes, "datasets": datasets}]}
    if layer.channels is None:
        metadata["image-label"] = version
    elif image.rgb and layer.dtype == "uint8":
        window = {"min": 0, "max": 255, "start": 0, "end": 255}
        colours = zip(("red", "green", "blue"), ("FF0000", "00FF00", "0000FF"), strict=True)
        metadata["omero"] = {
            "channels": [{"label": n, "color": c, "window": window, "active": True} for n, c in colours]
        }
    return metadata
