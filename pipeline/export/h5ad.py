"""AnnData's file, for Scanpy and Squidpy: a label set of one result, or of all results of a batch.

h5py writes it a part of the table at a time, by https://anndata.readthedocs.io/en/stable/fileformat-prose.html.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.base.errors import UserError
from pipeline.base.extras import require
from pipeline.base.geometry import Box, vec
from pipeline.base.redaction import without_secrets
from pipeline.export.cutout import Cutout, distinct_names
from pipeline.export.touching import touching_rows
from pipeline.results.exported import heading
from pipeline.results.layers import CLASSES, CLUSTERS
from pipeline.results.legend import channel_headings, legend
from pipeline.sources.info import ImageInfo

_CHUNK = 2**11  # values; a smaller dataset still takes a whole chunk
_INDEX = "_index"
_LEGENDS = {"class_name": CLASSES, "cluster": CLUSTERS}  # the columns that become categories, with their colours
_VERSIONS = {"anndata": "0.1.0", "csr_matrix": "0.1.0", "dict": "0.1.0"}  # of the encodings that are not at 0.2.0


def write(cutout: Cutout, path: Path) -> str:
    """Write one result's rows, and return their count as text."""
    return _write([cutout], {}, path)


def write_batch(cutouts: Sequence[Cutout], path: Path) -> str:
    """Write the rows of several results, each with its `stem` and `input`, and return their count as text."""
    stems = [cutout.result.path.name for cutout in cutouts]
    inputs = [without_secrets(cutout.result.record.config["input"]["path"]) for cutout in cutouts]
    return f"{_write(cutouts, {'stem': stems, 'input': inputs}, path)} from {len(cutouts):,} inputs"


def _write(cutouts: Sequence[Cutout], origins: Mapping[str, Sequence[str]], path: Path) -> str:
    """`origins` are more columns, with a value for each cutout."""
    _check_alike(cutouts)
    with _open(path) as file:
        writer = _Writer(file, cutouts, origins)
        for at, cutout in enumerate(cutouts):
            own = {name: _valid(values[at]) for name, values in origins.items()}
            writer.add(cutout, own, path.parent)
    return f"{writer.rows:,} rows of {len(writer.channels):,} channels"


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    """Open an HDF5 file on a file of Python's, which takes no lock and reports a full disk as any other writer."""
    h5py = require("h5py", "an .h5ad file")
    with path.open("w+b") as raw, h5py.File(raw, "w", rdcc_nbytes=0) as file:
        yield _marked(file, "anndata")


class _Writer:
    """The elements of a file, which grow as rows are added."""

    def __init__(self, file: Any, cutouts: Sequence[Cutout], origins: Mapping[str, Sequence[str]]) -> None:
        first = cutouts[0]
        means = _mean_columns(first)
        self.rows = 0
        self.channels = list(means)
        self._values = _growing(file, "X", np.float64, len(means))
        _texts(_frame(file, "var", [])[_INDEX], self.channels)
        self._spatial = _growing(_group(file, "obsm"), "spatial", np.float64, first.image.ndim)
        self._graph = _group(_group(file, "obsp"), "spatial_connectivities", "csr_matrix")
        for name, dtype in (("data", np.float32), ("indices", np.int64), ("indptr", np.int64)):
            _growing(self._graph, name, dtype)
        _append(self._graph["indptr"], np.zeros(1, np.int64))
        notes = _group(file, "uns")
        notes["spatial_unit"] = _unit(first.image)
        _marked(notes["spatial_unit"], "string")

        types = dict.fromkeys(origins, pa.string()) | _other_columns(first)
        keys = distinct_names(name.replace("/", "_") for name in types)  # a slash would make a group
        obs = _frame(file, "obs", keys)
        self._index = obs[_INDEX]
        self._columns = {}
        self._categories = {}
        for key, (name, kind) in zip(keys, types.items(), strict=True):
            if name not in origins and name not in _LEGENDS:
                integers = np.uint64 if name == "source_label" else np.int64
                self._columns[name] = _growing(obs, key, integers if pa.types.is_integer(kind) else np.float64)
                continue
            if name in origins:
                categories: list[Any] = list(dict.fromkeys(map(_valid, origins[name])))
            else:
                colours = _colours(cutouts, name)
                categories = list(colours)
                _texts(_growing(notes, f"{name}_colors", str), list(colours.values()))
            self._categories[name] = pa.array(categories, pa.int64() if name == "cluster" else pa.string())
            self._columns[name] = _categorical(obs, key, self._categories[name])

    def add(self, cutout: Cutout, origin: Mapping[str, str], scratch: Path) -> None:
        """Add a cutout's rows, and the graph between them. `origin` has the columns that all its rows share."""
        labels = [np.zeros(0, cutout.labels.dtype)]
        corners = []
        for table in cutout.exported_rows():
            if len(table):
                self._add_rows(cutout, table, origin)
                labels.append(table["label"].to_numpy())
                corners += [_corner(table, "min", np.min), _corner(table, "max", np.max)]
        box = Box.around(np.array(corners)) if corners else cutout.box
        for counts, neighbours in touching_rows(cutout, np.concatenate(labels), box, scratch):
            _append(self._graph["indptr"], len(self._graph["indices"]) + np.cumsum(counts))
            _append(self._graph["indices"], self.rows + neighbours)
            _append(self._graph["data"], np.ones(len(neighbours), np.float32))
        self.rows += sum(map(len, labels))
        self._graph.attrs["shape"] = (self.rows, self.rows)

    def _add_rows(self, cutout: Cutout, table: pa.Table, origin: Mapping[str, str]) -> None:
        image, means = cutout.image, _mean_columns(cutout)
        _append(self._values, np.column_stack([table[means[channel]].to_numpy() for channel in self.channels]))
        places = np.column_stack([table[f"position_{axis}"].to_numpy() for axis in image.axes])
        if _unit(image) == "micrometre":
            places *= np.divide(image.pixel_size or (), image.downsample)
        _append(self._spatial, places[:, ::-1])
        prefix = f"{origin['stem']}_" if origin else ""
        _texts(self._index, [f"{prefix}{label}" for label in table["label"].to_pylist()])
        for name, dataset in self._columns.items():
            column = pa.repeat(origin[name], len(table)) if name in origin else table[name]
            if name in self._categories:
                categories = self._categories[name]
                column = pc.index_in(column.cast(categories.type), categories).fill_null(-1)
            _append(dataset, column.to_numpy(zero_copy_only=False))


def _check_alike(cutouts: Sequence[Cutout]) -> None:
    """Refuse results whose rows do not fit one table. Their channels may come in any order."""
    aspects: dict[str, Callable[[Cutout], Any]] = {
        "channels": _mean_columns,
        "unit of length": lambda cutout: [_unit(cutout.image)],
        "columns": _other_columns,
    }
    for what, describe in aspects.items():
        wanted = set(describe(cutouts[0]))
        for other in cutouts[1:]:
            if odd := wanted.symmetric_difference(describe(other)):
                raise UserError(
                    f"{cutouts[0].result.path} and {other.result.path} differ in their {what} "
                    f"({', '.join(sorted(odd))}), so they do not fit one table: export each of them on its own"
                )


def _unit(image: ImageInfo) -> str:
    """Name the unit of `obsm["spatial"]`."""
    if image.transform:
        return "map unit"
    return "micrometre" if image.pixel_size else "pixel"


def _mean_columns(cutout: Cutout) -> dict[str, str]:
    """Give the heading of each channel's mean, by the channel's name. One that is measured twice counts once."""
    image = cutout.image
    selected = image.channel_names or ()
    repeats = {image.channels + at for at, each in enumerate(image.measured) if each.name in selected}
    named = enumerate(channel_headings(image))
    return {name: heading(f"mean_{at}", cutout.layer, image) for at, name in named if at not in repeats}


def _other_columns(cutout: Cutout) -> dict[str, pa.DataType]:
    """List the exported columns that are not in X, with their types."""
    schema = next(cutout.exported_rows()).schema
    means = set(_mean_columns(cutout).values())
    return {field.name: field.type for field in schema if field.name not in means}


def _colours(cutouts: Sequence[Cutout], column: str) -> dict[Any, str]:
    """Give the colour of each category that some row has. Scanpy's and Squidpy's statistics fail on an empty one."""
    colours: dict[Any, str] = {}
    for cutout in cutouts:
        present = {value for table in cutout.exported_rows([column]) for value in table[column].unique().to_pylist()}
        for value, category in legend(cutout.result.record, _LEGENDS[column]).items():
            key = value if column == "cluster" else category.name
            if key in present:
                colours.setdefault(key, f"#{bytes(category.colour).hex()}")
    return dict(sorted(colours.items()))


def _corner(table: pa.Table, end: str, extreme: Callable[[np.ndarray], Any]) -> tuple[int, ...]:
    """Find one corner of the box around all rows. `end` is min or max."""
    names = [name for name in (f"{end}_{axis}" for axis in "zyx") if name in table.column_names]
    return vec((extreme(table[name].to_numpy()) for name in names), fill=0)


def _valid(name: str) -> str:
    """Spell out the bytes of a file's name that are no text."""
    return name.encode("utf-8", "backslashreplace").decode()


def _marked(element: Any, encoding: str) -> Any:
    element.attrs.update({"encoding-type": encoding, "encoding-version": _VERSIONS.get(encoding, "0.2.0")})
    return element


def _group(parent: Any, name: str, encoding: str = "dict") -> Any:
    return _marked(parent.create_group(name), encoding)


def _growing(parent: Any, name: str, dtype: Any, *width: int) -> Any:
    """Make an array that has no rows yet. The type `str` is for text."""
    from h5py import string_dtype

    chunks = (max(_CHUNK // width[0], 1), *width) if width else (_CHUNK,)
    stored = string_dtype() if dtype is str else dtype
    dataset = parent.create_dataset(name, (0, *width), stored, maxshape=(None, *width), chunks=chunks)
    return _marked(dataset, "string-array" if dtype is str else "array")


def _append(dataset: Any, rows: np.ndarray) -> None:
    dataset.resize(len(dataset) + len(rows), axis=0)
    dataset[len(dataset) - len(rows) :] = rows


def _texts(dataset: Any, texts: Sequence[str]) -> None:
    _append(dataset, np.array(texts, object))


def _frame(parent: Any, name: str, columns: Sequence[str]) -> Any:
    """Make a data frame with an empty index."""
    frame = _group(parent, name, "dataframe")
    index = _growing(frame, _INDEX, str)
    frame.attrs[_INDEX] = _INDEX
    frame.attrs["column-order"] = np.array(columns, index.dtype)
    return frame


def _categorical(frame: Any, name: str, categories: pa.Array) -> Any:
    """Make a column of categories, and return its array of codes."""
    group = _group(frame, name, "categorical")
    group.attrs["ordered"] = False
    dtype = np.int64 if pa.types.is_integer(categories.type) else str
    _append(_growing(group, "categories", dtype), categories.to_numpy(zero_copy_only=False))
    return _growing(group, "codes", np.int32)
