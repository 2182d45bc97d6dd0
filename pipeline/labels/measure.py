"""Derive a label set whose labels each stand for some labels of a stored graph, and measure it.

1. measure  each part of the graph: its sums and its edges under their new labels
2. measure  each part of the table: the edges whose higher label it holds, merged, and what they add to both ends
3. measure  on a stretched map, each shard of the layer: the ground under each label
4. measure  each part of the table: its columns
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from pipeline.algorithms.adjacency import Adjacency, merge_edges
from pipeline.algorithms.features import FeatureMap
from pipeline.algorithms.measuring import shape_columns
from pipeline.algorithms.sums import SumLayout
from pipeline.labels import LabelSet, Measured, measured_key
from pipeline.labels.connect import Connected
from pipeline.labels.connect.sums import add_columns, add_up, distinct
from pipeline.labels.overlaps import count_ground, ground_areas
from pipeline.labels.runs import OpenChunks, Relabel, label_dtype, read_relabelled
from pipeline.results.hierarchy import StoredGraph
from pipeline.results.layers import Layer
from pipeline.results.table import Table, write_part
from pipeline.results.verify import Tally
from pipeline.sources.info import ImageInfo
from pipeline.sources.placement.units import real_unit
from pipeline.sources.survey import survey_magnitudes
from pipeline.sources.survey.scaling import Scaling, largest_summed
from pipeline.tasks import Setup
from pipeline.tasks.runner import StageRunner, TaskContext
from pipeline.tasks.shuffle import Shuffle
from pipeline.tasks.sizing import Stripes, slab_bytes

_RIM = 32  # pixels, which cover the usual growth of cells


@dataclass(frozen=True)
class MeasureSpec:
    """How the sums and the edges of a graph are taken."""

    features: FeatureMap
    layout: SumLayout
    adjacency: Adjacency
    rim: int = 0  # as in `Reduction`

    @classmethod
    def of(cls, image: ImageInfo, features: FeatureMap, axes: int) -> Self:
        """Plan for labels that are neighbours along the last `axes` axes."""
        layout = SumLayout.choose(image.ndim, np.dtype(image.dtype), features, True, image.measured_grids)
        return cls(features, layout, Adjacency.of(image.real_size or (1.0,) * image.ndim, axes))

    @classmethod
    def of_values(cls, setup: Setup, expected: Mapping[int, float] | None = None) -> Self:
        """Plan for things whose pixels are only added up. `expected` has, by channel, a value that they will pass."""
        image = setup.image
        bounds = [2.0 ** (8 * image.dtype.itemsize)] * len(image.channels)
        if image.dtype.kind == "f" or image.dtype.itemsize > 4:
            found = zip(image.channels, survey_magnitudes(image, image.channels), strict=True)
            bounds = [largest_summed(max(usual, (expected or {}).get(c, 0)), most) for c, (usual, most) in found]
        features = Scaling("scaled", tuple((0.0, bound) for bound in bounds)).feature_map(image.info, 1)
        spec = cls.of(setup.info, replace(features, steps_per_unit=features.limit / 100), image.info.ndim)
        return replace(spec, layout=replace(spec.layout, has_features=False), rim=_RIM if setup.config.cells else 0)


def _part_rows(layout: SumLayout) -> int:
    """Give the rows in each part of a table. Features always count, so that all sets of an image have such parts."""
    return Stripes.of(replace(layout, has_features=True).width, 1).enough


def part_firsts(count: int, layout: SumLayout) -> np.ndarray:
    """Give the first label of each part of a table with so many rows, and one past the last label."""
    return np.append(np.arange(1, max(count, 1) + 1, _part_rows(layout)), count + 1)


@dataclass(frozen=True)
class Grouping:
    """A set of `count` labels, as `relabel` makes it from those of a graph. What it gives the label 0 is left out."""

    layer: Layer
    spec: MeasureSpec
    graph: StoredGraph
    relabel: Relabel
    count: int
    members: str  # the name of the graph's labels, which the table counts

    @property
    def rows(self) -> int:
        """The rows in each part of the set's table."""
        return _part_rows(self.spec.layout)

    @property
    def firsts(self) -> np.ndarray:
        return part_firsts(self.count, self.spec.layout)

    def shuffle(self, step: str) -> Shuffle:
        return Shuffle(f"{self.layer.name}.{step}")


def derive(grouping: Grouping, open_parents: OpenChunks, connected: Connected | None) -> LabelSet:
    """Make the label set of a grouping. `open_parents` reads the graph's labels."""
    dtype = label_dtype(grouping.count)
    relabelled = partial(read_relabelled, open_chunks=open_parents, relabel=grouping.relabel, dtype=dtype)
    measure = partial(_measure, grouping=grouping, relabelled=relabelled)
    return LabelSet(grouping.layer, grouping.count, relabelled, measure, connected, grids=grouping.spec.layout.grids)


def _measure(runner: StageRunner, grouping: Grouping, relabelled: OpenChunks) -> Measured:
    width = grouping.spec.layout.width
    firsts = grouping.firsts
    parts = len(firsts) - 1
    size = slab_bytes(int(np.diff(grouping.graph.firsts).max()), width)
    grouping.shuffle("groups").run(runner, "measure", partial(_group, grouping=grouping), grouping.graph.parts, size)
    size = slab_bytes(min(grouping.rows, grouping.count), width)
    grouping.shuffle("borders").run(runner, "measure", partial(_border, grouping=grouping), parts, size)
    count_ground(runner, grouping.layer, relabelled, firsts)
    table = measured_key(runner, grouping.layer)
    task = partial(_tabulate, grouping=grouping, table=table)
    written = runner.complete("measure", task, parts, None, f"{grouping.layer.name}.table", size).facts
    return Measured(Table(runner.files, table), Tally.total(facts["tally"] for facts in written))


def _group(context: TaskContext, part: int, grouping: Grouping) -> None:
    """A task: sums by new label, each with a first column that counts the old labels, and edges between new labels."""
    graph, layout = grouping.graph, grouping.spec.layout
    first, stop = graph.firsts[part : part + 2].tolist()
    new = grouping.relabel(context, np.arange(first, stop))
    labels, places = distinct(new)
    columns = [np.ones(len(new), np.int64), *graph.sums(part, layout.names)]
    sums = add_columns(places, len(labels), columns, (1 + layout.lowest_at, 1 + layout.highest_at))

    lows, highs, *weights = graph.edges(part, grouping.spec.adjacency.names)
    new_lows, earlier = new.take(lows - first, mode="clip"), np.flatnonzero(lows < first)
    new_lows[earlier] = grouping.relabel(context, lows[earlier])
    new_highs = new[highs - first]
    outer = np.flatnonzero(new_lows != new_highs)
    edges = merge_edges(np.column_stack([column[outer] for column in (new_lows, new_highs, *weights)]))
    kept = labels != 0
    rows = {
        "sums": ((labels[kept] - 1) // grouping.rows, labels[kept], sums.T[kept]),
        "edges": ((edges[:, 1] - 1) // grouping.rows, edges),
    }
    grouping.shuffle("groups").send(context, part, rows)


def _border(context: TaskContext, part: int, grouping: Grouping) -> None:
    """A task: what the edges whose higher label one part holds add to the borders of their ends."""
    edges = merge_edges(grouping.shuffle("groups").gather(context, "edges", part, len(grouping.spec.adjacency.names)))
    send_borders(context, part, edges, grouping.shuffle("borders"), grouping.firsts)


def send_borders(
    context: TaskContext, part: int, edges: np.ndarray, shuffle: Shuffle, firsts: np.ndarray, **facts: Any
) -> None:
    """Send each end of some edges its count of neighbours, its faces and their area. Parts start at `firsts`."""
    inner = edges[:, 0] != 0
    labels, places = distinct(np.append(edges[:, 1], edges[inner, 0]))
    columns = [np.append(column, column[inner]) for column in (inner.astype(np.int64), edges[:, 2], edges[:, -1])]
    borders = add_columns(places, len(labels), columns, (3, 3))
    shuffle.send(context, part, {"borders": (firsts.searchsorted(labels, "right") - 1, labels, borders.T)}, **facts)


def received_borders(context: TaskContext, shuffle: Shuffle, part: int, labels: np.ndarray) -> np.ndarray:
    """Add up what `send_borders` sent a part: the neighbours, the faces and the area of each label."""
    return add_up(labels, shuffle.receive(context, "borders", part), 3, (3, 3))


def label_columns(
    context: TaskContext,
    layer: Layer,
    part: int,
    sums: np.ndarray,
    layout: SumLayout,
    adjacency: Adjacency,
    borders: np.ndarray,
    steps_per_unit: float = 1,
) -> dict[str, np.ndarray]:
    """Measure one part, from its sums of (column, label) and its borders. Those may lack neighbours."""
    *neighbours, faces, areas = borders
    layout.carry(sums)
    columns = layout.columns(sums, steps_per_unit)
    columns |= {"faces": faces} | shape_columns(layout, sums, areas, adjacency.areas)
    if unit := real_unit(context.image):
        columns |= unit.columns(sums[0], ground_areas(context, layer, part))
    return columns | ({"neighbours": neighbours[0]} if neighbours else {})


def _tabulate(context: TaskContext, part: int, grouping: Grouping, table: str) -> None:
    """A task: one part of the table."""
    spec, layout, layer = grouping.spec, grouping.spec.layout, grouping.layer
    labels = np.arange(*grouping.firsts[part : part + 2])
    received = grouping.shuffle("groups").receive(context, "sums", part)
    counted = add_up(labels, received, 1 + layout.width, (1 + layout.lowest_at, 1 + layout.highest_at))
    members, sums = counted[0], counted[1:]
    borders = received_borders(context, grouping.shuffle("borders"), part, labels)
    columns = {"label": labels.astype(label_dtype(grouping.count))}
    columns |= label_columns(context, layer, part, sums, layout, spec.adjacency, borders, spec.features.steps_per_unit)
    columns[grouping.members] = members
    outputs = context.outputs()
    write_part(outputs, table, part, columns)
    context.scratch.write(f"{layer.name}.table", part, {}, files=outputs.written, tally=Tally.of(labels, sums[0]))
