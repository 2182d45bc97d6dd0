"""A finished result, opened lazily."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.errors import UserError

if TYPE_CHECKING:
    import pyarrow.dataset
    import zarr

FORMAT = 1
SUMMARY = "run.json"
TABLE = "regions.parquet"
MODEL = "model.npz"
LAYERS = ("regions", "filtered", "clusters", "classes")


def layer_path(folder: Path, name: str) -> Path:
    return folder / f"{name}.ome.zarr"


class Result:
    """The folder of a whole run. Nothing but `summary`, which is run.json, is read until it is indexed."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        try:
            self.summary: dict[str, Any] = json.loads((self.path / SUMMARY).read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(f"{self.path} is not a finished result: it has no readable {SUMMARY}") from error
        if self.summary.get("format") != FORMAT:
            raise UserError(f"{self.path} has the format {self.summary.get('format')}; this seamfree reads {FORMAT}")

    def __repr__(self) -> str:
        return f"Result({str(self.path)!r})"

    @property
    def layers(self) -> list[str]:
        return [name for name in LAYERS if layer_path(self.path, name).is_dir()]

    def layer_folder(self, name: str) -> Path:
        if name not in self.layers:
            raise UserError(f"{self.path} has no layer {name}; it has {', '.join(self.layers) or 'none'}")
        return layer_path(self.path, name)

    def layer(self, name: str, level: int = 0) -> "zarr.Array":
        import zarr

        return zarr.open_array(self.layer_folder(name) / str(level), mode="r")

    @property
    def regions(self) -> "zarr.Array":
        return self.layer("regions")

    @property
    def filtered(self) -> "zarr.Array":
        return self.layer("filtered")

    @property
    def clusters(self) -> "zarr.Array":
        return self.layer("clusters")

    @property
    def classes(self) -> "zarr.Array":
        return self.layer("classes")

    @property
    def table(self) -> "pyarrow.dataset.Dataset":
        """One row for each region. `to_table()` reads it, with a choice of columns and a filter."""
        import pyarrow.dataset

        if not (self.path / TABLE).exists():
            raise UserError(f"{self.path} has no {TABLE}")
        return pyarrow.dataset.dataset(self.path / TABLE)
