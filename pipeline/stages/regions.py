"""Mean shift, from pixels to numbered regions.

1. segment  each chunk: its parts, their sums and its faces
2. stitch   each batch of chunks: the pairs of parts that their faces link
3. merge    one task: the region of each part that is not its region's first
4. number   each band: its regions in order, and its part of the table
5. write    each shard: the final labels, and the filtered image on request
"""

from functools import cache, partial
from typing import Any

import numpy as np

from pipeline.algorithms.chunk import Recipe, segment_chunk
from pipeline.algorithms.runs import LabelledRuns, Runs
from pipeline.backends import get_backend
from pipeline.backends.base import Parts
from pipeline.geometry import Box, ceil_div
from pipeline.merge.bands import Stripes
from pipeline.merge.join import join
from pipeline.merge.numbering import Joined, labels_of, sum_band
from pipeline.merge.seams import faces, linked_pairs
from pipeline.results.omezarr import ReadBox
from pipeline.results.result import TABLE
from pipeline.stages.job import Job, Run
from pipeline.stages.layers import assembler

_BATCH = 8  # chunks in a stitch task


def find_regions(run: Run, keep_filtered: bool = False, table: bool = True) -> dict[str, Any]:
    """Steps 1 to 4. Returns their entries of run.json."""
    chunks = run.job.plan.chunks
    task = partial(segment, keep_filtered=keep_filtered)
    reused = run.complete("segment", task, len(chunks), lambda index: chunks.box(index).size)
    return {
        "regions": reduce(run, table),
        "chunks": {"total": len(chunks), "reused": reused, "shape": list(chunks.cell[-run.job.plan.image.ndim :])},
    }


def reduce(run: Run, table: bool = True) -> int:
    """Steps 2 to 4. Returns the number of regions."""
    run.complete("stitch", stitch, ceil_div(len(run.job.plan.chunks), _BATCH))
    run.complete("merge", merge, 1)
    regions_before = run.job.scratch.open("merge")["regions_before"]
    run.complete("number", partial(number, table=table), len(regions_before) - 1)
    return int(regions_before[-1])


def label_dtype(regions: int) -> str:
    return "uint32" if regions < 2**32 else "uint64"


def _recipe(job: Job) -> Recipe:
    assert job.plan.recipe is not None
    return job.plan.recipe


def segment(job: Job, index: int, keep_filtered: bool) -> None:
    image, backend, recipe = job.source.open(), get_backend(job.device), _recipe(job)
    read = partial(image.read, allocate=backend.host_array)
    parts, filtered = segment_chunk(backend, recipe, job.plan.chunks.box(index), read, keep_filtered)
    store_parts(job, index, parts, None if filtered is None else recipe.features.to_pixels(filtered, image.dtype))


def store_parts(job: Job, index: int, parts: Parts, filtered: np.ndarray | None = None) -> None:
    recipe = _recipe(job)
    packed = {"starts": parts.runs.starts, "values": parts.runs.values}
    packed |= faces(parts, job.plan.chunks.box(index).shape, range(3 - recipe.meanshift.axes, 3))
    packed |= {"by_stripe": Stripes.of(recipe).count(parts.firsts)} | (
        {} if filtered is None else {"filtered": filtered}
    )
    job.scratch.write("segment", index, {"firsts": parts.firsts, "sums": parts.sums, **packed}, packed)


def stitch(job: Job, batch: int) -> None:
    chunks, recipe = job.plan.chunks, _recipe(job)
    open_chunk = cache(partial(job.scratch.open, "segment"))
    indices = range(batch * _BATCH, min((batch + 1) * _BATCH, len(chunks)))
    pairs = [
        linked_pairs(open_chunk(index)[f"last_{axis}"], open_chunk(index + chunks.strides[axis])[f"first_{axis}"])
        for index in indices
        for axis in range(3 - recipe.meanshift.axes, 3)
        if chunks.position(index)[axis] + 1 < chunks.counts[axis]
    ]
    by_stripe = np.sum([open_chunk(index)["by_stripe"] for index in indices], axis=0)
    arrays = {"pairs": np.concatenate([np.empty((0, 2), np.int64), *pairs]), "by_stripe": by_stripe}
    job.scratch.write("stitch", batch, arrays, ["by_stripe"])


def merge(job: Job, _: int) -> None:
    stripes = Stripes.of(_recipe(job))
    pairs, by_stripe = [], np.zeros(len(stripes), np.int64)
    for batch in range(ceil_div(len(job.plan.chunks), _BATCH)):
        stored = job.scratch.open("stitch", batch)
        pairs.append(stored["pairs"])
        by_stripe += stored["by_stripe"]
    job.scratch.write("merge", 0, join(np.concatenate(pairs), by_stripe, stripes))


def number(job: Job, band: int, table: bool) -> None:
    recipe, joined = _recipe(job), Joined(job.scratch.open("merge"))
    open_chunk = partial(job.scratch.open, "segment")
    regions, sums = sum_band(band, job.plan.chunks, recipe.layout, joined, open_chunk)
    if table:
        from pipeline.results.table import write_part

        before, total = joined.regions_before[[band, -1]]
        labels = np.arange(before + 1, before + 1 + len(regions), dtype=label_dtype(total))
        write_part(
            job.folder / TABLE, band, {"label": labels, **recipe.layout.columns(sums, recipe.features.steps_per_unit)}
        )
    job.scratch.write("number", band, {"regions": regions})


def read_runs(job: Job, block: Box) -> list[LabelledRuns]:
    """The chunks that meet a block, with their final labels."""
    chunks, joined = job.plan.chunks, Joined(job.scratch.open("merge"))
    open_band = partial(job.scratch.open, "number")
    pieces = []
    for index in chunks.overlapping(block):
        stored = job.scratch.open("segment", index)
        labels = np.concatenate([[0], labels_of(stored["firsts"], joined, open_band)])
        runs = Runs(stored["starts"], stored["values"])
        pieces.append(LabelledRuns(chunks.box(index), runs, labels.astype(label_dtype(joined.regions_before[-1]))))
    return pieces


def read_labels(job: Job, block: Box) -> ReadBox:
    """A reader of final labels within a block."""
    chunks, pieces = job.plan.chunks, read_runs(job, block)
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


def read_filtered(job: Job, block: Box) -> ReadBox:
    """A reader of the filtered image within a block."""
    image, chunks = job.plan.image, job.plan.chunks
    stored = ((chunks.box(index), job.scratch.open("segment", index)) for index in chunks.overlapping(block))
    pieces = ((box, file["filtered"]) for box, file in stored if "filtered" in file)
    return assembler(block, image.channels, image.dtype, pieces)
