"""The table of the layers that a result can hold. The result folder, the report, export and the command line follow it.

It imports nothing but the standard library, since `--help` reads it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipeline.results.record import Findings

Categories = list[tuple[int, str, int]]  # each one's value in its layer, its name, and its count of pixels


@dataclass(frozen=True)
class Layer:
    """One kind of OME-Zarr image in a result.

    A *numbered* layer holds labels 1..N, with a row for each in a table. A *categorical* one holds a few named values.
    """

    name: str
    noun: str  # one of what it holds, which is also its column in the table of a numbered layer
    numbered: bool = False
    categories: Callable[["Findings"], Categories] | None = None

    @property
    def holds_labels(self) -> bool:
        """False for an image with channels."""
        return self.numbered or self.categories is not None

    def path(self, result: Path) -> Path:
        """Its OME-Zarr folder in a result."""
        return result / f"{self.name}.ome.zarr"

    def table_path(self, result: Path) -> Path:
        """Its folder of Parquet parts in a result."""
        return result / f"{self.name}.parquet"


def _clusters(found: "Findings") -> Categories:
    return [(k, f"cluster {k}", area) for k, area in enumerate(found.kmeans.areas, 1)] if found.kmeans else []


def _classes(found: "Findings") -> Categories:
    svm = found.svm
    return [(n, name, svm.areas[name]) for n, name in zip(svm.class_values, svm.classes, strict=True)] if svm else []


REGIONS = Layer("regions", "region", numbered=True)
FILTERED = Layer("filtered", "filtered pixel")
CLUSTERS = Layer("clusters", "cluster", categories=_clusters)
CLASSES = Layer("classes", "class", categories=_classes)

LAYERS = {layer.name: layer for layer in (REGIONS, FILTERED, CLUSTERS, CLASSES)}
LABEL_LAYERS = {name: layer for name, layer in LAYERS.items() if layer.holds_labels}
