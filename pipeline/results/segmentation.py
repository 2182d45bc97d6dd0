"""A numbered layer and its table, as the stages that build on them read them."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from pipeline.base.geometry import Box
from pipeline.results.layers import REGIONS, SUMMARY, Layer
from pipeline.results.manifest import Manifest, StoredFile
from pipeline.results.omezarr_reader import LayerReader
from pipeline.results.result import Result


@dataclass(frozen=True)
class Segmentation:
    """A numbered layer in a result folder. Only a run that is still writing it gives the last two fields."""

    folder: Path
    layer: Layer = REGIONS
    table: Path | None = None
    manifest: Manifest | None = None

    @property
    def parts(self) -> list[StoredFile]:
        """The files of its table, in label order."""
        from pipeline.results.table import list_parts  # pyarrow is slow to import

        return list_parts(self.table or self.layer.table_path(self.folder), self.files)

    @property
    def reader(self) -> LayerReader:
        """Of its finest level."""
        return LayerReader(self.layer.path(self.folder), files=self.files)

    def read(self, box: Box) -> np.ndarray:
        """The labels of a box, as (z, y, x)."""
        return self.reader.read(box)

    @property
    def files(self) -> Manifest:
        """Those of its result."""
        if self.manifest is not None:
            return self.manifest
        state = StoredFile(self.folder / SUMMARY, None).checked().stat()
        return _files_of(self.folder, (state.st_ino, state.st_ctime_ns))


@lru_cache(maxsize=4)
def _files_of(folder: Path, _stamp: object) -> Manifest:
    return Result(folder).files
