"""A finished result, opened lazily."""

import json
import os
import uuid
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import ValidationError

from pipeline.base.errors import DamagedError, UserError
from pipeline.base.extras import require
from pipeline.config.input import InputConfig
from pipeline.results.layers import FIRST_LAYERS, REGIONS, SUMMARY, Layer
from pipeline.results.omezarr import LayerReader
from pipeline.results.record import FORMAT, RunRecord
from pipeline.results.releases import spelt_out, upgraded
from pipeline.sources import open_image
from pipeline.sources.image import Image
from pipeline.sources.placement.units import describe_sides
from pipeline.store import Store, holds
from pipeline.store.bucket import store_at
from pipeline.store.files import Manifest, damage_in, is_sealed
from pipeline.store.urls import Url, location

if TYPE_CHECKING:
    import dask.array
    import pandas
    import pyarrow.dataset
    import xarray
    import zarr

    from pipeline.results.table import Table


class Result:
    """The folder of a finished run. Only run.json is read at first; layers and tables are read as they are indexed.

    Each file is compared with its checksum when it is first read. One that is missing or damaged raises `UserError`.

    Parameters
    ----------
    path : str or path
        The `output.path` of the run, which may be the URL of a bucket.

    Attributes
    ----------
    summary : dict
        The content of run.json.
    regions, objects, instances, clusters, classes : ([Z, ]Y, X) zarr.Array
        The label layers at full resolution. Asking for one that the run did not write raises `UserError`.
    filtered : (C, [Z, ]Y, X) zarr.Array
        The filtered image, if the run had `output.filtered`.

    Examples
    --------
    >>> import pipeline
    >>> config = {"input": {"path": "sample:stack"}, "meanshift": {"spatial_radius": 4}, "output": {"path": "balls"}}
    >>> _ = pipeline.run(config)
    >>> result = pipeline.Result("balls")
    >>> result.layers
    ['regions']
    >>> result.regions.shape
    (48, 192, 192)
    >>> result.table.count_rows()
    61
    """

    def __init__(self, path: str | os.PathLike[str] | Url) -> None:
        self.path = location(path)
        self.store: Store = store_at(self.path)
        try:
            self.summary: dict[str, Any] = json.loads(self.store.get(SUMMARY))
        except OSError as error:
            raise UserError(f"{self.path} is not a finished result: it has no readable {SUMMARY}") from error
        except ValueError as error:
            raise DamagedError(self.path / SUMMARY) from error
        version = self.summary.get("format") if isinstance(self.summary, dict) else None
        if isinstance(version, int) and version > FORMAT and is_sealed(self.summary):
            raise UserError(f"{self.path} has the format {version}; this seamfree reads up to {FORMAT}")
        if version is None or ((version != 1 or "checksum" in self.summary) and not is_sealed(self.summary)):
            raise DamagedError(self.path / SUMMARY, "damaged, or was edited")

    @classmethod
    def pending(cls, store: Store, record: RunRecord) -> Self:
        """The result of a run that has written its layers, but not yet run.json."""
        result = cls.__new__(cls)
        vars(result).update(path=store.path(), store=store, summary=record.to_json(), record=record)
        return result

    def __repr__(self) -> str:
        image = self.record.image
        size = f" of {describe_sides(image.pixel_size)}" if image.pixel_size else ""
        channels = f"channels {', '.join(image.channel_names)}" if image.channel_names else f"{image.channels} channel"
        channels += "s" * (not image.channel_names and image.channels > 1)
        shape = " x ".join(f"{length:,}" for length in image.shape[-image.ndim :])
        rows = {"image": f"{shape} pixels{size}, {image.dtype}, {channels}"}
        for layer in self.record.layers:
            if layer.is_label_set:
                rows[layer.name] = f"{self.record.counts[layer.name]:,} labels, with a table"
            else:
                rows[layer.name] = ", ".join(name for _, name, _ in self.record.categories(layer)) or "an image"
        width = max(map(len, rows))
        return "\n".join([f"Result({str(self.path)!r})", *(f"  {name:{width}}  {text}" for name, text in rows.items())])

    def __getattr__(self, name: str) -> "zarr.Array":
        listed = (layer["name"] for layer in vars(self).get("summary", {}).get("layers", ()))
        if name not in {*(layer.name for layer in FIRST_LAYERS), *listed}:
            raise AttributeError(f"'Result' object has no attribute {name!r}")
        return self.layer(name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.layers]

    @cached_property
    def record(self) -> RunRecord:
        """The content of run.json, with types."""
        try:
            return RunRecord.model_validate(upgraded(self.summary, self.store))
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"]))
            raise UserError(f"{self.path / SUMMARY} is damaged: its {key} is missing or wrong") from None

    @cached_property
    def files(self) -> Manifest:
        """Its files, with their checksums."""
        return Manifest(self.store, self.record.files)

    @property
    def layers(self) -> list[str]:
        """The names of the layers that its run wrote."""
        return [layer.name for layer in self.record.layers]

    def described(self, name: str) -> Layer:
        """Look up one of its layers by name."""
        if name not in self.layers:
            raise UserError(f"{self.path} has no layer {name}; it has {', '.join(self.layers) or 'none'}")
        layer = self.record.layers[self.layers.index(name)]
        if isinstance(self.path, Path) and not holds(self.store, layer.key):  # a bucket has no folder to lose
            raise DamagedError(self.store.path(layer.key), "missing")
        return layer

    def layer(self, name: str, level: int = 0) -> "zarr.Array":
        """Open a layer at one level of its pyramid. Level 0 is the finest; each higher one halves the finest axes."""
        import zarr  # it is slow to import, as are pyarrow's datasets

        from pipeline.store.zarr_store import CheckedStore

        key = f"{self.described(name).key}/{level}"
        if not any(self.files.get(f"{key}/{each}") for each in ("zarr.json", ".zarray")):
            raise DamagedError(self.store.path(key), "missing, or is no level of its layer")
        return zarr.open_array(CheckedStore(self.files, key), mode="r")

    def to_dask(self, name: str, level: int = 0) -> "dask.array.Array":
        """Give a layer as a lazy Dask array, with a block for each of its files. `level` is as for `layer`."""
        import dask.array

        layer = self.layer(name, level)
        key = f"{name}-{uuid.uuid4().hex}"  # a later run may put other labels in the same place
        return dask.array.from_array(layer, layer.shards or "auto", key, meta=np.empty((0,) * layer.ndim, layer.dtype))

    def to_xarray(self, name: str) -> "xarray.DataArray":
        """Give a layer as a lazy xarray, with the input's coordinates and CRS."""
        from pipeline.results import coordinates

        xarray = require("xarray", "to_xarray")
        image, pixels = self.record.image, self.to_dask(name)
        stored = self.record.files.get(coordinates.COORDINATES) and self.files[coordinates.COORDINATES]
        dimensions = coordinates.decode_coordinates(stored.read()) if stored else coordinates.dimensions_of(image)
        coords: dict[str, Any] = {
            each.name: (each.name, each.values, each.attributes) for each in dimensions if each.values is not None
        }
        if pixels.ndim > image.ndim and image.channel_names:
            coords["c"] = list(image.channel_names)
        if mapping := coordinates.grid_mapping(image):
            coords["spatial_ref"] = (), 0, mapping
        array = xarray.DataArray(pixels, coords, ["c", *(each.name for each in dimensions)][-pixels.ndim :], name)
        array.encoding |= {"grid_mapping": "spatial_ref"} if mapping else {}
        return array

    def to_pandas(self, name: str) -> "pandas.DataFrame":
        """Read all of a label set's table as it is exported: with channels by name, and with `position_<axis>`."""
        from pipeline.results.exported import as_exported

        require("pandas", "to_pandas")
        return as_exported(self.tables[name].to_table(), self.described(name), self.record.image).to_pandas()

    def reader(self, name: str, level: int = 0) -> LayerReader:
        """Open a layer of labels or categories, to read it by box. The level -1 is the coarsest."""
        return LayerReader(self.files, self.described(name).key, level)

    def rows(self, name: str) -> "Table":
        """Open the table of a label set, to read it by label or by part."""
        from pipeline.results.table import Table  # workers start before a run imports Arrow

        return Table(self.files, Layer(name, "").table, self.record.counts[name])

    @property
    def table(self) -> "pyarrow.dataset.Dataset":
        """One row for each region. `to_table()` reads it, with a choice of columns and a filter."""
        if REGIONS.name not in self.tables:
            raise UserError(f"{self.path} has no {REGIONS.table}")
        return self.tables[REGIONS.name]

    @property
    def tables(self) -> Mapping[str, "pyarrow.dataset.Dataset"]:
        """The table of each label set, such as `instances`, by its name. Each is checked when it is asked for."""
        return _Tables(self)

    def source(self, level: int | None = None) -> Image:
        """Open the input as the run read it, with no `mask` or calibration; or with `level`, all of that level."""
        config = InputConfig.model_validate(spelt_out(self.record.config)["input"])
        whole = {"level": level, "resolution": None, "roi": None}
        return open_image(config if level is None else config.model_copy(update=whole))


class _Tables(Mapping[str, "pyarrow.dataset.Dataset"]):
    """The tables of a result, as pyarrow's datasets."""

    def __init__(self, result: Result) -> None:
        self._result = result

    def __iter__(self) -> Iterator[str]:
        return iter(self._result.record.counts)

    def __len__(self) -> int:
        return len(self._result.record.counts)

    def __contains__(self, name: object) -> bool:
        return name in self._result.record.counts

    def __getitem__(self, name: str) -> "pyarrow.dataset.Dataset":
        import pyarrow.dataset

        if name not in self:
            raise _NoTableError(f"{self._result.path} has no table {name}; it has {', '.join(self) or 'none'}")
        rows = self._result.rows(name)
        if damage := damage_in(rows.parts):
            raise damage[0]
        len(rows)  # it notices a lost part of format 1
        return pyarrow.dataset.dataset([str(part.on_disk()) for part in rows.parts], format="parquet")


class _NoTableError(UserError, KeyError):
    __str__ = UserError.__str__
