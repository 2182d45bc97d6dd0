"""A numbered layer and its table, as the stages that build on them read them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.base.geometry import Box
from pipeline.results.layers import REGIONS, Layer
from pipeline.results.omezarr_reader import LayerReader


@dataclass(frozen=True)
class Segmentation:
    """A numbered layer in a result folder: the run's own, or the one that `regions_from` names."""

    folder: Path
    layer: Layer = REGIONS

    @property
    def parts(self) -> list[Path]:
        """The files of its table, in label order."""
        from pipeline.results.table import list_parts  # pyarrow is slow to import

        return list_parts(self.layer.table_path(self.folder))

    def read(self, box: Box) -> np.ndarray:
        """The labels of a box, as (z, y, x)."""
        return LayerReader(self.layer.path(self.folder)).read(box)
