"""From numbered fragments to their stored adjacency graph.

1. graph  each chunk: the edges between the labels of its fragments' contacts, and those across its far faces
2. graph  each part: the edges whose higher label it holds, merged
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from pipeline.algorithms.adjacency import Adjacency, merge_edges
from pipeline.algorithms.sums import SumLayout
from pipeline.labels.connect import Connected, Labels, SumsTable
from pipeline.labels.connect.roots import Reduction
from pipeline.results.hierarchy import EDGES, SUMS, StoredGraph
from pipeline.results.table import write_part
from pipeline.store.pieces import Piece
from pipeline.tasks.runner import StageRunner, TaskContext
from pipeline.tasks.shuffle import Shuffle

_BYTES_PER_EDGE = 80  # while a task merges them

Amend = Callable[[np.ndarray], dict[str, np.ndarray]]  # gives other values for some columns of some labels' sums


def sums_table(folder: str, layout: SumLayout, amend: Amend | None = None) -> SumsTable:
    """Describe the table of sums of the graph in a folder, which the reduction writes."""
    return SumsTable(f"{folder}/{SUMS}", partial(_sum_columns, layout=layout, amend=amend))


def find_edges(
    runner: StageRunner, connected: Connected, adjacency: Adjacency, folder: str
) -> tuple[StoredGraph, np.ndarray]:
    """Add the edges to the sums that a reduction has left in a folder. Returns the graph, and each part's edges."""
    reduction = connected.reduction
    found = Shuffle(reduction.key("edges"))
    parts = len(connected.firsts) - 1
    task = partial(_find, reduction=reduction, adjacency=adjacency, found=found)
    size = _BYTES_PER_EDGE * adjacency.ndim**2 * int(connected.fragments[:, 0].max())
    sent = found.run(runner, "graph", task, len(runner.context.chunks), size)
    task = partial(_store, adjacency=adjacency, found=found, folder=f"{folder}/{EDGES}", key=reduction.key("graph"))
    size = 2 * _BYTES_PER_EDGE * sum(facts["edges"] for facts in sent) // parts
    stored = runner.complete("graph", task, parts, key=reduction.key("graph"), task_bytes=size).facts
    graph = StoredGraph.open(runner.files, folder, connected.firsts)
    return graph, np.array([facts["edges"] for facts in stored])


def _sum_columns(labels: np.ndarray, sums: np.ndarray, layout: SumLayout, amend: Amend | None) -> dict[str, np.ndarray]:
    return dict(zip(layout.names, sums, strict=True)) | (amend(labels) if amend else {})


def outer_edges(
    context: TaskContext,
    index: int,
    reduction: Reduction,
    adjacency: Adjacency,
    labels: Labels,
    piece: Piece,
    own: np.ndarray,
) -> np.ndarray:
    """Find the edges across a chunk's far faces, and at the image's edge. `own` has the labels of its fragments."""
    chunks = context.chunks
    box = chunks.box(index)

    def layer(piece: Piece, names: np.ndarray, axis: int, end: int) -> np.ndarray:
        return names[piece[f"layers_{axis}"][end]] if len(names) > 1 else np.zeros(box.section(axis, 0).shape, np.int64)

    borders = []
    for axis in range(3 - adjacency.ndim, 3):
        last = layer(piece, own, axis, 1)
        following = outside = np.zeros_like(last)
        if box.stop[axis] < chunks.shape[axis]:
            beyond = context.scratch.open(reduction.stage, index + chunks.strides[axis])
            following = layer(beyond, labels.of_fragments(index + chunks.strides[axis], beyond), axis, 0)
        borders.append(adjacency.across(last, following, axis))
        if box.start[axis] == 0:
            borders.append(adjacency.across(outside, layer(piece, own, axis, 0), axis))
    return merge_edges(np.concatenate(borders))


def _find(context: TaskContext, index: int, reduction: Reduction, adjacency: Adjacency, found: Shuffle) -> None:
    """A task: one chunk's edges. Its near faces belong to the chunks before it."""
    labels, piece = Labels(context, reduction), context.scratch.open(reduction.stage, index)
    own = labels.of_fragments(index, piece)
    edges = outer_edges(context, index, reduction, adjacency, labels, piece, own)
    if len(own) > 1:
        edges = np.concatenate([adjacency.inside(piece["contacts"], own), edges])
    parts = labels.firsts.searchsorted(edges[:, 1], "right") - 1
    found.send(context, index, {"edges": (parts, edges)}, edges=len(edges))


def _store(context: TaskContext, part: int, adjacency: Adjacency, found: Shuffle, folder: str, key: str) -> None:
    """A task: one part of the table of edges."""
    edges = merge_edges(found.gather(context, "edges", part, len(adjacency.names)))
    outputs = context.outputs()
    write_part(outputs, folder, part, dict(zip(adjacency.names, edges.T, strict=True)))
    context.scratch.write(key, part, {}, files=outputs.written, edges=len(edges))
