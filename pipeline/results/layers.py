"""The names in a result, and the description of a layer. run.json lists the layers that its result has.

It imports nothing but the standard library, since `--help` reads it.
"""

import re
from dataclasses import dataclass, field
from typing import Literal

SUMMARY = "run.json"
MODEL = "model.npz"
REPORT = "report.html"
ZONES = "zones.csv"
POSITIVE = "positive"  # the entry of run.json, and the layer of the rows in zones.csv, for the rules of `positive`
NEIGHBOURS = "neighbours.parquet"  # the table of the cells that touch
HIERARCHY = "hierarchy"  # the folder of the tables from which objects of any scale follow

Categories = list[tuple[int, str, int]]  # each one's value in its layer, its name, and its count of pixels

_ENTRY = re.compile("|".join([r"\w+\.(ome\.zarr|parquet)", *map(re.escape, (HIERARCHY, MODEL, REPORT, ZONES))]))
# What lies inside a layer or a table: metadata, shards, tiles or parts.
_INNER = re.compile(r"(\d+/)?(zarr\.json|\.zarray|\.zattrs|\.zgroup)|\d+(/c)?(/\d+)+|(\w+/)?part-\d+\.parquet")


@dataclass(frozen=True)
class Layer:
    """One OME-Zarr image of a result.

    A *label set* holds `labels` 1..N, with a row for each in a table. Other layers hold a few named `categories`, or
    an `image` with channels.
    """

    name: str
    noun: str  # one of what it holds; for categories, also their column in the table of a label set
    kind: Literal["labels", "categories", "image"] = "labels"
    # Whether every unmasked pixel has a value. If not, it holds things to count, or their categories.
    covers: bool = field(default=False, compare=False)
    colour: str = "#ff5ad2"  # of a label set's outlines

    @property
    def is_label_set(self) -> bool:
        return self.kind == "labels"

    @property
    def is_counted(self) -> bool:
        """Whether it is a set of things, which zones count and which take the categories under them."""
        return self.is_label_set and not self.covers

    @property
    def key(self) -> str:
        """Its OME-Zarr folder in a result."""
        return f"{self.name}.ome.zarr"

    @property
    def table(self) -> str:
        """Its folder of Parquet parts in a result."""
        return f"{self.name}.parquet"

    @property
    def entries(self) -> list[str]:
        """Its folders in a result."""
        return [self.key, self.table] if self.is_label_set else [self.key]


# The layers that a result could have before run.json listed them. A new one is described in its method's folder.
REGIONS = Layer("regions", "region", covers=True, colour="#fff000")
OBJECTS = Layer("objects", "object", covers=True, colour="#00ffff")
FILTERED = Layer("filtered", "filtered pixel", "image", covers=True)
CLUSTERS = Layer("clusters", "cluster", "categories", covers=True)
CLASSES = Layer("classes", "class", "categories", covers=True)
INSTANCES = Layer("instances", "instance", colour="#50ff28")
FIRST_LAYERS = (REGIONS, OBJECTS, FILTERED, CLUSTERS, CLASSES, INSTANCES)

CELLS = Layer("cells", "cell", colour="#ff9d2e")


def looks_like_output(key: str) -> bool:
    """Tell whether a run could write a file of this name, or a reader would take it for one that a run wrote."""
    entry, _, inner = key.partition("/")
    return bool(_ENTRY.fullmatch(entry) and (not inner or _INNER.fullmatch(inner)))


def entry_of(key: str) -> str:
    """Name the file or folder at the top of a result that holds a key."""
    return key.partition("/")[0]
