"""The `objects` and `instances` sections. docs/objects.md explains them."""

from typing import Annotated, Any

from pydantic import Discriminator, Field, Tag

from pipeline.config.base import Count, Index, Number, Positive, Section
from pipeline.config.input import Threshold
from pipeline.config.units import Length, Size


class ObjectsConfig(Section):
    """The `objects` section."""

    scale: Annotated[Number, Field(ge=0)] = 256.0


class Cluster(Section):
    """An `instances.of` that names a cluster of k-means."""

    cluster: Count


def _kind_of_foreground(value: Any) -> str:
    if isinstance(value, Cluster) or (isinstance(value, dict) and "cluster" in value):
        return "clusters"
    if isinstance(value, list | tuple):
        return "classes"
    return "threshold" if isinstance(value, dict | Threshold) else "class"


class InstancesConfig(Section):
    """The `instances` section."""

    of: Annotated[
        Annotated[Index | str, Tag("class"), Field(union_mode="smart")]
        | Annotated[tuple[Index | str, ...], Tag("classes"), Field(min_length=1)]
        | Annotated[Cluster, Tag("clusters")]
        | Annotated[Threshold, Tag("threshold")],
        Discriminator(_kind_of_foreground),
    ]
    diameter: Positive | Length | None = None
    min_size: Index | Size = 1

    @property
    def classes(self) -> tuple[str | int, ...]:
        """The classes that `of` names, if it does."""
        return self.of if isinstance(self.of, tuple) else (self.of,) if isinstance(self.of, str | int) else ()
