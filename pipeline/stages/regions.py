"""Mean shift, from pixels to numbered regions.

1. segment  each chunk: its fragments, their sums and its faces
2. stitch   each group of chunks: the pairs of fragments that their faces link
3. merge    one task: the region of each fragment that is not its region's first
4. number   each slab: its regions in order, and its part of the table
5. write    each shard: the final labels, and the filtered image on request
"""

import logging
from functools import cache, partial

import numpy as np

from pipeline.algorithms.backend import Fragments
from pipeline.algorithms.chunk import RegionSpec, segment_chunk
from pipeline.algorithms.run_lengths import LabelledChunk, RunLengths
from pipeline.backends import get_backend
from pipeline.base.geometry import Box, ceil_div
from pipeline.merge.faces import faces, linked_pairs
from pipeline.merge.join import join
from pipeline.merge.numbering import MergedRegions, labels_of, sum_slab
from pipeline.merge.slabs import Stripes
from pipeline.results.layers import FILTERED, REGIONS
from pipeline.results.omezarr import ReadBox
from pipeline.results.segmentation import Segmentation
from pipeline.stages.layers import NumberedLayer, assembler, label_dtype, paint
from pipeline.stages.runner import StageRunner, TaskContext

log = logging.getLogger(__name__)

_GROUP = 8  # chunks in a stitch task


def make_regions(runner: StageRunner, keep_filtered: bool) -> NumberedLayer:
    """All five steps."""
    count = find_regions(runner, keep_filtered)
    if not count:
        log.warning("every pixel is masked, so there are no regions")
    paint(runner, REGIONS, label_dtype(count), read_labels, read_runs)
    if keep_filtered:
        paint(runner, FILTERED, runner.context.plan.image.dtype, read_filtered)
    return NumberedLayer(Segmentation(runner.context.folder), count, read_labels)


def find_regions(runner: StageRunner, keep_filtered: bool = False, table: bool = True) -> int:
    """Steps 1 to 4. Returns the number of regions."""
    chunks, task = runner.context.plan.chunks, partial(segment, keep_filtered=keep_filtered)
    runner.note_reused(runner.complete("segment", task, len(chunks), lambda index: chunks.box(index).size))
    return reduce(runner, table)


def reduce(runner: StageRunner, table: bool = True) -> int:
    """Steps 2 to 4. Returns the number of regions."""
    runner.complete("stitch", stitch, ceil_div(len(runner.context.plan.chunks), _GROUP))
    runner.complete("merge", merge, 1)
    regions_before = runner.context.scratch.open("merge")["regions_before"]
    runner.complete("number", partial(number, table=table), len(regions_before) - 1)
    return int(regions_before[-1])


def _spec(context: TaskContext) -> RegionSpec:
    assert context.plan.region_spec is not None
    return context.plan.region_spec


def segment(context: TaskContext, index: int, keep_filtered: bool) -> None:
    image, backend, spec = context.source.open(), get_backend(context.device), _spec(context)
    read = partial(image.read, allocate=backend.host_array)
    fragments, filtered = segment_chunk(backend, spec, context.plan.chunks.box(index), read, keep_filtered)
    store_fragments(
        context, index, fragments, None if filtered is None else spec.features.to_pixels(filtered, image.dtype)
    )


def store_fragments(context: TaskContext, index: int, fragments: Fragments, filtered: np.ndarray | None = None) -> None:
    spec = _spec(context)
    packed = {"starts": fragments.runs.starts, "values": fragments.runs.values}
    packed |= faces(fragments, context.plan.chunks.box(index).shape, range(3 - spec.meanshift.axes, 3))
    packed |= {"by_stripe": Stripes.of(spec).count(fragments.firsts)} | (
        {} if filtered is None else {"filtered": filtered}
    )
    context.scratch.write("segment", index, {"firsts": fragments.firsts, "sums": fragments.sums, **packed}, packed)


def stitch(context: TaskContext, group: int) -> None:
    chunks, spec = context.plan.chunks, _spec(context)
    open_chunk = cache(partial(context.scratch.open, "segment"))
    indices = range(group * _GROUP, min((group + 1) * _GROUP, len(chunks)))
    pairs = [
        linked_pairs(open_chunk(index)[f"last_{axis}"], open_chunk(index + chunks.strides[axis])[f"first_{axis}"])
        for index in indices
        for axis in range(3 - spec.meanshift.axes, 3)
        if chunks.position(index)[axis] + 1 < chunks.counts[axis]
    ]
    by_stripe = np.sum([open_chunk(index)["by_stripe"] for index in indices], axis=0)
    arrays = {"pairs": np.concatenate([np.empty((0, 2), np.int64), *pairs]), "by_stripe": by_stripe}
    context.scratch.write("stitch", group, arrays, ["by_stripe"])


def merge(context: TaskContext, _: int) -> None:
    stripes = Stripes.of(_spec(context))
    pairs, by_stripe = [], np.zeros(len(stripes), np.int64)
    for group in range(ceil_div(len(context.plan.chunks), _GROUP)):
        stored = context.scratch.open("stitch", group)
        pairs.append(stored["pairs"])
        by_stripe += stored["by_stripe"]
    context.scratch.write("merge", 0, join(np.concatenate(pairs), by_stripe, stripes))


def number(context: TaskContext, slab: int, table: bool) -> None:
    spec, merged = _spec(context), MergedRegions(context.scratch.open("merge"))
    open_chunk = partial(context.scratch.open, "segment")
    regions, sums = sum_slab(slab, context.plan.chunks, spec.layout, merged, open_chunk)
    if table:
        from pipeline.results.table import write_part

        before, total = merged.regions_before[[slab, -1]]
        labels = np.arange(before + 1, before + 1 + len(regions), dtype=label_dtype(total))
        write_part(
            REGIONS.table_path(context.folder),
            slab,
            {"label": labels, **spec.layout.columns(sums, spec.features.steps_per_unit)},
        )
    context.scratch.write("number", slab, {"regions": regions})


def read_runs(context: TaskContext, block: Box) -> list[LabelledChunk]:
    """The chunks that meet a block, with their final labels."""
    chunks, merged = context.plan.chunks, MergedRegions(context.scratch.open("merge"))
    open_slab = partial(context.scratch.open, "number")
    pieces = []
    for index in chunks.overlapping(block):
        stored = context.scratch.open("segment", index)
        labels = np.concatenate([[0], labels_of(stored["firsts"], merged, open_slab)])
        runs = RunLengths(stored["starts"], stored["values"])
        pieces.append(LabelledChunk(chunks.box(index), runs, labels.astype(label_dtype(merged.regions_before[-1]))))
    return pieces


def read_labels(context: TaskContext, block: Box) -> ReadBox:
    """A reader of final labels within a block."""
    chunks, pieces = context.plan.chunks, read_runs(context, block)
    runs = {
        index: piece.runs.lookup(piece.labels) for index, piece in zip(chunks.overlapping(block), pieces, strict=True)
    }
    dtype = pieces[0].labels.dtype

    def read(box: Box) -> np.ndarray:
        out = np.empty(box.shape, dtype)
        for index in chunks.overlapping(box):
            chunk = chunks.box(index)
            runs[index].paint((box & chunk).within(chunk), out, (box & chunk).within(box))
        return out[None]

    return read


def read_filtered(context: TaskContext, block: Box) -> ReadBox:
    """A reader of the filtered image within a block."""
    image, chunks = context.plan.image, context.plan.chunks
    stored = ((chunks.box(index), context.scratch.open("segment", index)) for index in chunks.overlapping(block))
    pieces = ((box, file["filtered"]) for box, file in stored if "filtered" in file)
    return assembler(block, image.channels, image.dtype, pieces)
