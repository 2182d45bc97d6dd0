"""The table of the layers that a result can hold. The result folder, the report, export and the command line follow it.

It imports nothing but the standard library, since `--help` reads it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.results.record import Findings

SUMMARY = "run.json"
MODEL = "model.npz"
REPORT = "report.html"
ZONES = "zones.csv"
HIERARCHY = "hierarchy"  # the folder of the tables from which objects of any scale follow
INTERIM = "interim"  # while a run goes on, the folder for tables that will get more columns

Categories = list[tuple[int, str, int]]  # each one's value in its layer, its name, and its count of pixels


@dataclass(frozen=True)
class Layer:
    """One kind of OME-Zarr image in a result.

    A *numbered* layer holds labels 1..N, with a row for each in a table. A *categorical* one holds a few named values.
    """

    name: str
    noun: str  # one of what it holds, which is also its column in the table of a numbered layer
    asked_by: str | None  # the config key that makes a run write it; regions come from several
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


REGIONS = Layer("regions", "region", None, numbered=True)
OBJECTS = Layer("objects", "object", "objects", numbered=True)
INSTANCES = Layer("instances", "instance", "instances", numbered=True)
FILTERED = Layer("filtered", "filtered pixel", "output.filtered")
CLUSTERS = Layer("clusters", "cluster", "kmeans", categories=_clusters)
CLASSES = Layer("classes", "class", "svm", categories=_classes)

LAYERS = {layer.name: layer for layer in (REGIONS, OBJECTS, FILTERED, CLUSTERS, CLASSES, INSTANCES)}
LABEL_LAYERS = {name: layer for name, layer in LAYERS.items() if layer.holds_labels}


def layers_of(config: Mapping[str, Any], regions: bool) -> list[Layer]:
    """The layers in the result of a resolved config. `regions` says whether it has any."""

    def is_set(key: str) -> bool:
        section, _, name = key.partition(".")
        return bool((config.get(section) or {}).get(name) if name else config.get(section))

    return [layer for layer in LAYERS.values() if (is_set(layer.asked_by) if layer.asked_by else regions)]
