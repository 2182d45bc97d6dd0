"""Make a label set of some of a reduction's labels, which are its *patches*, and measure it.

A thing is one patch or several. Its first patch is its *head*, and things are numbered in the order of their heads. So
a part of the table reads its heads' sums from the slabs, and only the sums of the other patches are sent to it.

1. number   each chunk: the thing of each fragment
2. measure  each chunk: the faces of its things' borders
3. measure  if a thing can have several patches, each slab: the sums of those that are no heads
4. measure  each part of the table: its columns
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from pipeline.algorithms.adjacency import Adjacency
from pipeline.labels import LabelSet, Measured, measured_key
from pipeline.labels.connect import Connected, Labels, slab_sums, store_labels
from pipeline.labels.connect.sums import add_rows, add_up
from pipeline.labels.graph import outer_edges
from pipeline.labels.measure import label_columns, part_firsts
from pipeline.labels.overlaps import count_ground
from pipeline.labels.runs import Lookup, by_label, label_dtype
from pipeline.results.layers import Layer
from pipeline.results.table import Table, write_part
from pipeline.results.verify import Tally
from pipeline.tasks.runner import StageRunner, TaskContext
from pipeline.tasks.shuffle import Shuffle
from pipeline.tasks.sizing import slab_bytes

MoreColumns = Callable[[TaskContext, np.ndarray], dict[str, np.ndarray]]  # of some consecutive things


@dataclass(frozen=True)
class Ranking:
    """The things of a reduction. Under `key`, each slab has left what `store_ranks` stores."""

    connected: Connected
    key: str
    before: np.ndarray  # the count of things whose heads come before each slab, and then of all
    has_others: bool  # whether a thing can have several patches

    @classmethod
    def of(cls, connected: Connected, key: str, facts: list[dict[str, int]]) -> "Ranking":
        """Collect the facts of the tasks that called `store_ranks`."""
        before = np.cumsum([0, *(each["count"] for each in facts)])
        return cls(connected, key, before, any(each["others"] for each in facts))

    @property
    def count(self) -> int:
        return int(self.before[-1])

    @property
    def firsts(self) -> np.ndarray:
        """The first label of each part of the table, and one past the last label."""
        return part_firsts(self.count, self.connected.reduction.layout)

    def shuffle(self, step: str) -> Shuffle:
        return Shuffle(f"{self.key}.{step}")

    def relabel(self, context: TaskContext, patches: np.ndarray) -> np.ndarray:
        """Give the thing of each patch, or 0."""
        slabs, patches = self.connected.firsts, patches.astype(np.int64)
        heads = Lookup(self.key, "heads", "int64", slabs).take(context, patches) if self.has_others else patches
        ranks = Lookup(self.key, "ranks", "uint32", slabs).take(context, heads)
        things = np.where(ranks, ranks + self.before[slabs.searchsorted(heads, "right") - 1], 0)
        return things.astype(label_dtype(self.count))

    def slabs_of(self, things: np.ndarray) -> list[tuple[int, slice]]:
        """List the slabs that have the heads of some consecutive things, each with those among its own heads."""
        first, stop = (int(things[0]) - 1, int(things[-1])) if len(things) else (0, 0)
        starts, stops = self.before[:-1], self.before[1:]
        slabs = np.flatnonzero(np.maximum(starts, first) < np.minimum(stops, stop)).tolist()
        return [(slab, slice(max(first - starts[slab], 0), stop - starts[slab])) for slab in slabs]


def store_ranks(
    context: TaskContext,
    key: str,
    slab: int,
    first: int,
    is_head: np.ndarray,
    heads: np.ndarray | None = None,
    **more: np.ndarray,
) -> None:
    """Leave a slab's piece. Its labels start at `first`. `heads` has the head of each, or 0 if it is left out."""
    arrays = {"ranks": by_label(first, np.cumsum(is_head, dtype=np.uint32) * is_head)}
    count = int(np.count_nonzero(is_head))
    if heads is not None:
        arrays["heads"] = by_label(first, heads)
    others = 0 if heads is None else int(np.count_nonzero(heads)) - count
    context.scratch.write(key, slab, {**arrays, **more}, count=count, others=others)


def ranked_set(
    runner: StageRunner, layer: Layer, ranking: Ranking, adjacency: Adjacency, more: MoreColumns | None = None
) -> LabelSet:
    """Make the label set of a ranking."""
    connected = ranking.connected
    store_labels(runner, connected.reduction, None if ranking.count == connected.count else ranking.relabel)
    measure = partial(_measure, layer=layer, ranking=ranking, adjacency=adjacency, more=more)
    grids = connected.reduction.layout.grids
    return LabelSet(layer, ranking.count, connected.open_chunks, measure, connected, grids=grids)


def _measure(
    runner: StageRunner, layer: Layer, ranking: Ranking, adjacency: Adjacency, more: MoreColumns | None
) -> Measured:
    connected, firsts = ranking.connected, ranking.firsts
    rows = max(int(np.diff(each).max()) for each in (connected.firsts, firsts))
    size = slab_bytes(rows, connected.reduction.layout.width)
    task = partial(_send_borders, ranking=ranking, adjacency=adjacency)
    ranking.shuffle("borders").run(runner, "measure", task, len(runner.context.chunks))
    if ranking.has_others:
        task = partial(_send_others, ranking=ranking)
        ranking.shuffle("others").run(runner, "measure", task, len(connected.firsts) - 1, size)
    count_ground(runner, layer, connected.open_chunks, firsts)
    table = measured_key(runner, layer)
    task = partial(_tabulate, layer=layer, ranking=ranking, adjacency=adjacency, more=more, table=table)
    written = runner.complete("measure", task, len(firsts) - 1, None, f"{layer.name}.table", size).facts
    return Measured(Table(runner.files, table), Tally.total(facts["tally"] for facts in written))


def _send_borders(context: TaskContext, chunk: int, ranking: Ranking, adjacency: Adjacency) -> None:
    """A task: rows of a thing, and some faces of its border with their area."""
    reduction = ranking.connected.reduction
    labels, piece = Labels(context, reduction), context.scratch.open(reduction.stage, chunk)
    own = labels.of_fragments(chunk, piece)
    edges = outer_edges(context, chunk, reduction, adjacency, labels, piece, own)
    inner = adjacency.borders(piece["contacts"], own) if len(own) > 1 else np.zeros((1, 2), np.int64)
    things = np.concatenate([own.astype(np.int64), edges[:, 0], edges[:, 1]])
    kept = np.flatnonzero(things)
    things, borders = things[kept], np.concatenate([inner, *[edges[:, [2, -1]]] * 2]).take(kept, axis=0)
    parts = ranking.firsts.searchsorted(things, "right") - 1
    ranking.shuffle("borders").send(context, chunk, {"borders": (parts, things, borders)})


def _send_others(context: TaskContext, slab: int, ranking: Ranking) -> None:
    """A task: the sums of one slab's patches that belong to a thing, and are not its head."""
    stored = context.scratch.open(ranking.key, slab)
    places = np.flatnonzero((stored.rows("heads")[0] != 0) & (stored.rows("ranks")[0] == 0))
    things = ranking.relabel(context, places + ranking.connected.firsts[slab]).astype(np.int64)
    sums = slab_sums(context, ranking.connected.reduction, slab, places)
    parts = ranking.firsts.searchsorted(things, "right") - 1
    ranking.shuffle("others").send(context, slab, {"sums": (parts, things, sums.T)})


def _tabulate(
    context: TaskContext,
    part: int,
    layer: Layer,
    ranking: Ranking,
    adjacency: Adjacency,
    more: MoreColumns | None,
    table: str,
) -> None:
    """A task: one part of the table."""
    reduction, labels = ranking.connected.reduction, np.arange(*ranking.firsts[part : part + 2])
    sums, filled = np.empty((reduction.layout.width, len(labels)), np.int64), 0
    for slab, own in ranking.slabs_of(labels):
        places = np.flatnonzero(context.scratch.open(ranking.key, slab).rows("ranks")[0])[own]
        slab_sums(context, reduction, slab, places, sums[:, filled : filled + len(places)])
        filled += len(places)
    if ranking.has_others:
        add_rows(sums, labels, ranking.shuffle("others").receive(context, "sums", part), reduction.columns)
    borders = add_up(labels, ranking.shuffle("borders").receive(context, "borders", part), 2, (2, 2))
    columns = {"label": labels.astype(label_dtype(ranking.count))}
    columns |= label_columns(context, layer, part, sums, reduction.layout, adjacency, borders)
    outputs = context.outputs()
    write_part(outputs, table, part, columns | (more(context, labels) if more else {}))
    context.scratch.write(f"{layer.name}.table", part, {}, files=outputs.written, tally=Tally.of(labels, sums[0]))
