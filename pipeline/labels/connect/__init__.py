"""The reduction: from the fragments in each chunk to labels 1..N, their sums, and readers that paint those labels.

A fragment is named by the raster index of its first pixel in the whole image. In the terms of union-find, a label's
first fragment is its *root*, and the others are its *members*. Labels are numbered by *slabs*: runs of raster indices
that do not depend on the chunk grid. No task holds more than a bounded share of the image. `roots` has stages 1 to 3.

4. number  on the client: the slabs, and which leaves of the merge tree each one needs
5. number  each slab: its regions in order, their labels by chunk, and its part of the table
6. number  if contacts are needed, each chunk: its labels from all slabs
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from pipeline.algorithms.backend import Fragments
from pipeline.algorithms.run_lengths import LabelledChunk, RunLengths
from pipeline.backends import get_backend
from pipeline.base.geometry import Box
from pipeline.labels.connect.roots import MergeTree, Reduction, count_by_stripe, find_roots
from pipeline.labels.connect.sums import Roots, magnitudes, narrowed, take_columns
from pipeline.labels.runs import OpenChunks, Relabel, label_dtype
from pipeline.results.table import write_part
from pipeline.results.verify import Tally
from pipeline.sources.raster import Allocator
from pipeline.store.files import OutputWriter as OutputWriter
from pipeline.store.pieces import Arrays, Piece, Sections
from pipeline.tasks.runner import StageRunner, Task, TaskContext
from pipeline.tasks.sizing import slab_bytes

_MOST_PINNED = 4  # chunks of a block whose runs go where a GPU reads them fastest; small arrays gain nothing
_SUM_TYPES = ("int16", "int32", "int64")


@dataclass(frozen=True)
class SumsTable:
    """A table that the reduction writes, and what makes its columns of some labels and their sums."""

    key: str
    columns: Callable[[np.ndarray, np.ndarray], dict[str, np.ndarray]]


@dataclass(frozen=True)
class Connected:
    """The outcome of a reduction."""

    reduction: Reduction
    firsts: np.ndarray  # the first label of each slab, and one past the last label
    tally: Tally
    largest: int  # the most pixels that a label has
    fragments: np.ndarray  # for each chunk, its count of fragments and of runs

    @property
    def count(self) -> int:
        return int(self.firsts[-1]) - 1

    @property
    def open_chunks(self) -> OpenChunks:
        return partial(read_chunks, reduction=self.reduction)


def connect(runner: StageRunner, reduction: Reduction, task: Task, tables: Sequence[SumsTable]) -> Connected:
    """Run the task that stores each chunk's fragments, and then the whole reduction."""
    stored = runner.each_chunk(reduction.stage, task)
    tree = find_roots(runner, reduction)
    key = reduction.key
    task = partial(_plan_slabs, reduction=reduction, tree=tree)
    [slabs] = runner.complete("number", task, 1, key=key("slabs"), on_client=True).facts
    task, size = partial(_number, reduction=reduction, tables=tables), slab_bytes(slabs["most"], reduction.layout.width)
    numbered = runner.complete("number", task, slabs["count"], key=key("number"), task_bytes=size).facts
    if reduction.has_graph and not reduction.is_ranked:
        store_labels(runner, reduction)
    return Connected(
        reduction,
        np.cumsum([1, *(facts["regions"] for facts in numbered)]),
        Tally.total(facts["tally"] for facts in numbered),
        max(facts["largest"] for facts in numbered),
        np.array([[facts["fragments"], facts["runs"]] for facts in stored]),
    )


def store_labels(runner: StageRunner, reduction: Reduction, relabel: Relabel | None = None) -> None:
    """Collect each chunk's labels once, since its contacts and its layers all need them."""
    task = partial(_store_labels, reduction=reduction, relabel=relabel)
    runner.complete("number", task, len(runner.context.chunks), key=reduction.key("labels"))


def slab_sums(
    context: TaskContext, reduction: Reduction, slab: int, places: np.ndarray, out: np.ndarray | None = None
) -> np.ndarray:
    """Read the sums of some labels of a ranked reduction, by their places in a slab, as (column, label)."""
    piece = reduction.open(context, "number", slab)
    out = np.empty((reduction.layout.width, len(places)), np.int64) if out is None else out
    for dtype in _SUM_TYPES:
        take_columns(piece[dtype], places, piece[f"{dtype} columns"], out)
    return out


def slab_sizes(context: TaskContext, reduction: Reduction, slab: int) -> list[np.ndarray]:
    """Read the size of each label of a slab of a ranked reduction, and its sums along y and x."""
    return list(reduction.open(context, "number", slab)["sizes"])


def _stored_sums(sums: np.ndarray, ndim: int) -> Arrays:
    """Give each column of a slab's sums the narrowest type that holds it. That leaves about two fifths to write."""
    types = np.searchsorted([np.iinfo(dtype).max for dtype in _SUM_TYPES], magnitudes(sums))
    arrays = {"sizes": sums[[0, ndim - 1, ndim]]}
    for number, dtype in enumerate(_SUM_TYPES):
        columns = np.flatnonzero(types == number)
        arrays |= {f"{dtype} columns": columns, dtype: narrowed(sums, columns, np.dtype(dtype))}
    return arrays


def _plan_slabs(context: TaskContext, _: int, reduction: Reduction, tree: MergeTree) -> None:
    """A task: the edges of the slabs, the regions before each, and the leaves that have roots or sums for each."""
    leaves, open_leaf = tree.levels[0], partial(reduction.open, context, "roots")
    roots = np.empty((2, 0), np.int64)
    for start in range(0, len(leaves), 64):
        roots = count_by_stripe([tuple(roots), *(tuple(open_leaf(leaf)["roots"]) for leaf in leaves[start:][:64])])
    edges, before = reduction.stripes.slabs(*roots)
    stripes = (np.append(piece["roots"][0], piece.counts("sums")[0]) for piece in map(open_leaf, leaves))
    slabs = [np.unique(edges.searchsorted(each, "right") - 1) for each in stripes]
    slab, leaf = np.concatenate(slabs), np.repeat(leaves, list(map(len, slabs)))
    order = np.argsort(slab, kind="stable")
    arrays: Arrays = {
        "edges": edges,
        "before": before,
        "tree": tree.nodes,
        "leaves": Sections.grouped(slab[order], leaf[order]),
    }
    facts: dict[str, Any] = {"regions": int(before[-1]), "count": len(edges) - 1, "most": int(np.diff(before).max())}
    context.scratch.write(reduction.key("slabs"), 0, arrays, **facts)


def _number(context: TaskContext, slab: int, reduction: Reduction, tables: Sequence[SumsTable]) -> None:
    """A task: one slab's labels by chunk, and its part of each table."""
    slabs, chunks = reduction.open(context, "slabs"), context.chunks
    open_leaf = cache(partial(reduction.open, context, "roots"))
    tree, (start, stop) = MergeTree(chunks, slabs["tree"]), slabs["edges"][slab : slab + 2].tolist()
    box, leaves = reduction.stripes.box(start, stop, chunks.shape), slabs.rows("leaves", slab, slab + 1)[0].tolist()
    before, after, total = slabs["before"][[slab, slab + 1, -1]].tolist()
    members, near = {}, []
    for leaf in leaves:
        (members[leaf],), inside = open_leaf(leaf).rows("by_stripe", start, stop), box & tree.pixels(leaf)
        near += [(chunk, leaf) for chunk in chunks.overlapping(inside)] if inside.size else []
    roots, stops = Roots(after - before, reduction.layout.width), {}
    for chunk, leaf in sorted(near):
        if "fragments" in (piece := context.scratch.open(reduction.stage, chunk)):
            firsts, rows = piece.rows("fragments", start, stop)
            stops[chunk] = roots.add(firsts, rows, members[leaf])
    order, sums, shared = roots.in_order(
        (open_leaf(leaf).rows("sums", start, stop) for leaf in leaves), reduction.columns
    )
    reduction.layout.carry(sums)
    in_order, labels = (
        np.arange(before + 1, after + 1, dtype=label_dtype(total)),
        np.empty(len(order), label_dtype(total)),
    )
    labels[order] = in_order
    outputs = context.outputs()
    for table in tables:
        write_part(outputs, table.key, slab, table.columns(in_order, sums))
    facts: dict[str, Any] = {"files": outputs.written, "regions": len(order), "tally": Tally.of(in_order, sums[0])}
    facts["largest"] = int(sums[0].max(initial=0))
    shared = np.sort(order[shared])  # the roots that have members, by chunk
    arrays = {
        **(_stored_sums(sums, reduction.layout.ndim) if reduction.is_ranked else {}),
        "labels": Sections(np.array(list(stops)), np.array(list(stops.values()), np.int64), labels),
        "shared": Sections.grouped(
            chunks.boxes_of(roots.names[shared]),
            np.column_stack([roots.names[shared], labels[shared].astype(np.int64)]),
        ),
    }
    context.scratch.write(reduction.key("number"), slab, arrays, **facts)


def _store_labels(context: TaskContext, chunk: int, reduction: Reduction, relabel: Relabel | None) -> None:
    """A task: collect the labels of one chunk's fragments."""
    labels = Labels(context, reduction).collect(chunk, context.scratch.open(reduction.stage, chunk))
    context.scratch.write(reduction.key("labels"), chunk, {"labels": relabel(context, labels) if relabel else labels})


class Labels:
    """The labels that a finished reduction gives the fragments, as a task reads them."""

    def __init__(self, context: TaskContext, reduction: Reduction) -> None:
        self._context, self._reduction, self._chunks = context, reduction, context.chunks
        self._open = lru_cache(64)(partial(reduction.open, context))
        self._slabs = slabs = self._open("slabs")
        self._tree, self._edges = MergeTree(self._chunks, slabs["tree"]), slabs["edges"]
        self._dtype = label_dtype(slabs.facts["regions"])

    @property
    def firsts(self) -> np.ndarray:
        """The first label of each slab, and one past the last label."""
        return self._slabs["before"] + 1

    def chunk(self, index: int, block: Box, allocate: Allocator = np.empty) -> LabelledChunk:
        """A chunk with the label of each fragment, or a rim of it that holds all of its pixels in a block."""
        box, piece = self._chunks.box(index), self._context.scratch.open(self._reduction.stage, index)
        rims, wanted = self._reduction.rims(box), box & block
        if name := next((name for name, rim in rims.items() if name in piece and rim & wanted == wanted), None):
            box, runs = rims[name], RunLengths.encode(piece[name])
        elif "fragments" in piece:
            runs = RunLengths(*(piece.read(name, allocate) for name in ("starts", "values")))
        else:
            runs = Fragments.masked(box.shape, self._reduction.layout).runs
        return LabelledChunk(box, runs, self.of_fragments(index, piece))

    def of_fragments(self, chunk: int, piece: Piece) -> np.ndarray:
        """The label of each fragment number of a chunk, whose piece is open. The number 0 has the label 0."""
        return self._open("labels", chunk)["labels"] if self._reduction.has_graph else self.collect(chunk, piece)

    def collect(self, chunk: int, piece: Piece) -> np.ndarray:
        """As `of_fragments`, from the slabs that have numbered them."""
        labels = np.zeros(piece.facts["fragments"] + 1, self._dtype)
        if len(labels) == 1:
            return labels
        leaf = int(self._tree.holding(np.array([chunk]))[0])
        members, roots = self._open("roots", leaf).rows("by_chunk", chunk, chunk + 1)
        is_root = np.ones(len(labels), bool)
        is_root[0] = is_root[members] = False
        own = (self._open("number", slab) for slab in np.unique(self._slab_of(piece.counts("fragments")[0])).tolist())
        labels[is_root] = np.concatenate([each.rows("labels", chunk, chunk + 1)[0] for each in own])
        slabs, owners = self._slab_of(roots // self._reduction.stripes.pixels), self._chunks.boxes_of(roots)
        holders = (divmod(key, len(self._chunks)) for key in np.unique(slabs * len(self._chunks) + owners).tolist())
        if known := [self._open("number", slab).rows("shared", owner, owner + 1)[0] for slab, owner in holders]:
            names, numbers = np.concatenate(known).T
            order = np.argsort(names)
            labels[members] = numbers[order[names[order].searchsorted(roots)]]
        return labels

    def _slab_of(self, stripes: np.ndarray) -> np.ndarray:
        """The slab of each stripe, or the nearest if the stripe has no root."""
        return np.clip(self._edges.searchsorted(stripes, "right") - 1, 0, len(self._edges) - 2)


def read_chunks(context: TaskContext, block: Box, reduction: Reduction) -> list[LabelledChunk]:
    """The chunks that meet a block, with the label of each fragment."""
    labels, chunks = Labels(context, reduction), list(context.chunks.overlapping(block))
    allocate = get_backend(context.device).host_array if len(chunks) <= _MOST_PINNED else np.empty
    return [labels.chunk(index, block, allocate) for index in chunks]
