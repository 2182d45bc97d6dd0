"""The second half of the reduction: from roots to labels 1..N, the table, and readers that paint those labels.

4. number  here: the slabs, and which leaves of the merge tree each one needs
5. number  each slab: its regions in order, their labels by chunk, and its part of the table
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.algorithms.backend import Fragments
from pipeline.algorithms.run_lengths import LabelledChunk, RunLengths
from pipeline.base.geometry import Box
from pipeline.base.pieces import Arrays, Piece, Sections
from pipeline.merge.join import replace_members
from pipeline.merge.numbering import add_up, groups
from pipeline.merge.slabs import slab_bytes
from pipeline.merge.tree import MergeTree
from pipeline.results.manifest import OutputWriter
from pipeline.results.tally import Tally
from pipeline.stages.layers import label_dtype
from pipeline.stages.merging import Reduction, count_by_stripe, find_roots
from pipeline.stages.runner import StageRunner, TaskContext


@dataclass(frozen=True)
class Table:
    """Where the parts of a table go, and the function that turns sums of (column, region) into its columns."""

    folder: Path
    columns: Callable[[np.ndarray], dict[str, np.ndarray]]


def reduce(runner: StageRunner, reduction: Reduction, table: Table | None) -> tuple[int, Tally]:
    """Run the whole reduction. Returns the number of regions, and the tally of their table."""
    tree, key = find_roots(runner, reduction), reduction.key
    task = partial(_plan_slabs, reduction=reduction, tree=tree)
    [slabs] = runner.complete("number", task, 1, key=key("slabs"), here=True).facts
    task, size = partial(_number, reduction=reduction, table=table), slab_bytes(slabs["most"], reduction.layout.width)
    numbered = runner.complete("number", task, slabs["count"], key=key("number"), task_bytes=size)
    return slabs["regions"], Tally.total(facts["tally"] for facts in numbered.facts)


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


def _number(context: TaskContext, slab: int, reduction: Reduction, table: Table | None) -> None:
    """A task: one slab's labels by chunk, and its part of the table."""
    slabs, chunks = reduction.open(context, "slabs"), context.plan.chunks
    tree, (start, stop) = MergeTree(chunks, slabs["tree"]), slabs["edges"][slab : slab + 2].tolist()
    box, leaves = reduction.stripes.box(start, stop, chunks.shape), slabs.rows("leaves", slab, slab + 1)[0].tolist()
    rows = {}  # of the roots, by chunk
    for leaf in leaves:
        (members,), near = (
            reduction.open(context, "roots", leaf).rows("by_stripe", start, stop),
            box & tree.pixels(leaf),
        )
        for chunk in chunks.overlapping(near) if near.size else ():
            if "fragments" in (piece := context.scratch.open(reduction.stage, chunk)):
                firsts, sums = piece.rows("fragments", start, stop)
                is_root = members.searchsorted(firsts) == members.searchsorted(firsts, "right")
                rows[chunk] = (firsts, sums) if is_root.all() else (firsts[is_root], sums[is_root])
    owners = np.array(sorted(rows), np.int64)
    counts = [len(rows[chunk][0]) for chunk in owners.tolist()]
    roots = np.concatenate([np.empty(0, np.int64), *(rows[chunk][0] for chunk in owners.tolist())])
    regions, (before, total) = np.sort(roots, kind="stable"), slabs["before"][[slab, -1]].tolist()
    labels = (before + 1 + regions.searchsorted(roots)).astype(label_dtype(total))

    of_members = (reduction.open(context, "roots", leaf).rows("sums", start, stop) for leaf in leaves)
    all_rows = itertools.chain(map(rows.pop, owners.tolist()), of_members)
    sums = add_up(regions, all_rows, reduction.layout.width, reduction.columns)
    in_order, outputs = (
        np.arange(before + 1, before + 1 + len(regions), dtype=labels.dtype),
        OutputWriter(context.folder),
    )
    if table:
        from pipeline.results.table import part_name, write_part  # pyarrow is slow to import

        write_part(outputs, table.folder / part_name(slab), {"label": in_order, **table.columns(sums)})
    arrays = {"labels": Sections(owners, np.cumsum(counts), roots, labels)}
    context.scratch.write(
        reduction.key("number"), slab, arrays, files=outputs.written, tally=Tally.of(in_order, sums[0])
    )


def read_chunks(context: TaskContext, block: Box, reduction: Reduction) -> list[LabelledChunk]:
    """The chunks that meet a block, with the label of each fragment."""
    slabs, chunks = reduction.open(context, "slabs"), context.plan.chunks
    tree, edges, dtype = MergeTree(chunks, slabs["tree"]), slabs["edges"], label_dtype(slabs.facts["regions"])

    def labels_of(chunk: int, piece: Piece) -> np.ndarray:
        (roots,), leaf = piece.rows("fragments", arrays=slice(1)), int(tree.holding(np.array([chunk]))[0])
        replace_members(roots, *reduction.open(context, "roots", leaf).rows("by_chunk", chunk, chunk + 1))
        labels = np.zeros(len(roots) + 1, dtype)
        for slab, in_slab in groups(edges.searchsorted(roots // reduction.stripes.pixels, "right") - 1):
            numbered = reduction.open(context, "number", slab)
            for owner, places in groups(chunks.cells_of(roots[in_slab])):
                names, numbers = numbered.rows("labels", owner, owner + 1)
                labels[1 + in_slab[places]] = numbers[names.searchsorted(roots[in_slab[places]])]
        return labels

    def read(chunk: int) -> LabelledChunk:
        box, piece = chunks.box(chunk), context.scratch.open(reduction.stage, chunk)
        if "fragments" not in piece:
            return LabelledChunk(box, Fragments.masked(box.shape, reduction.layout).runs, np.zeros(1, dtype))
        return LabelledChunk(box, RunLengths(piece["starts"], piece["values"]), labels_of(chunk, piece))

    return list(map(read, chunks.overlapping(block)))
