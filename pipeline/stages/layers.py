"""Write an OME-Zarr layer and its pyramid. Tasks follow shards, not chunks, so each file has one writer."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from pipeline.algorithms.backend import Packer
from pipeline.backends import get_backend
from pipeline.base.device import DeviceMemoryError
from pipeline.base.errors import RunError
from pipeline.base.geometry import Box, Grid, ceil_div, vec
from pipeline.base.jit import jit
from pipeline.results.layers import REGIONS, Layer
from pipeline.results.manifest import OutputWriter
from pipeline.results.omezarr import LayerWriter, ReadBox, reader_of
from pipeline.results.segmentation import Segmentation
from pipeline.results.tally import Tally
from pipeline.stages.packing import OpenChunks, OpenPainter, OpenReader, can_be_packed, from_host, from_runs, pack_shard
from pipeline.stages.runner import StageRunner, TaskContext


@dataclass(frozen=True)
class NumberedLayer:
    """A layer of labels 1..N, for the stages that build on it."""

    stored: Segmentation  # for its table; its own files may not be written yet
    count: int
    tally: Tally | None  # of its pixels, unless its files were copied as they are
    open_chunks: OpenChunks
    largest_share: float | None = None  # of the unmasked pixels; only regions have it


def label_dtype(count: int) -> str:
    """The type of a layer with so many labels."""
    return "uint32" if count < 2**32 else "uint64"


def paint(
    runner: StageRunner,
    layer: Layer,
    dtype: str,
    open_reader: OpenReader,
    expected: Tally | None = None,
    open_painter: OpenPainter | None = None,
) -> Tally:
    """Write a layer of the result. Returns the tally of its pixels, which must be the one that its table gives."""
    image = runner.context.plan.image
    channels = None if layer.holds_labels else image.channels
    writer = LayerWriter(layer.path(runner.context.folder), image, dtype, runner.ome_zarr, channels)
    painted = write_layer(runner, writer, open_reader, "write" if layer == REGIONS else layer.name, open_painter)
    if expected is not None:
        check_tally(layer, painted, expected)
    return painted


def check_tally(layer: Layer, painted: Tally, expected: Tally) -> None:
    """Refuse a layer whose pixels are not those that its table gives."""
    if painted != expected:
        raise RunError(
            f"the {layer.name} that were written do not agree with their table, so the result is not complete. "
            "Run the same command again; if that fails too, add --overwrite"
        )


def paint_chunks(
    runner: StageRunner, layer: Layer, dtype: str, open_chunks: OpenChunks, expected: Tally | None = None
) -> Tally:
    """As `paint`, from run-length encoded labels."""
    open_painter = partial(from_runs, open_chunks=open_chunks)
    return paint(runner, layer, dtype, partial(read_painted, open_chunks=open_chunks), expected, open_painter)


def read_painted(context: TaskContext, block: Box, open_chunks: OpenChunks) -> ReadBox:
    """A reader of the labels within a block, which paints only the box that it is asked for."""
    chunks = open_chunks(context, block)
    runs = [each.runs.lookup(each.labels) for each in chunks]
    starts, stops = (np.array([getattr(each.box, end) for each in chunks]) for end in ("start", "stop"))

    def read(box: Box) -> np.ndarray:
        out = np.empty(box.shape, runs[0].values.dtype)
        for index in np.flatnonzero(((starts < box.stop) & (stops > box.start)).all(axis=1)):
            chunk = chunks[index].box
            runs[index].paint((box & chunk).within(chunk), out, (box & chunk).within(box))
        return out[None]

    return read


def labels_at(context: TaskContext, places: np.ndarray, open_chunks: OpenChunks) -> np.ndarray:
    """The labels of some pixels that lie close together, given as rows of z, y and x."""
    labels = np.zeros(len(places), np.int64)
    for chunk in open_chunks(context, Box.around(places)):
        inside = ((places >= chunk.box.start) & (places < chunk.box.stop)).all(axis=1)
        labels[inside] = chunk.labels[chunk.runs.at(places[inside] - chunk.box.start)]
    return labels


def write_layer(
    runner: StageRunner,
    layer: LayerWriter,
    open_reader: OpenReader,
    stage: str = "write",
    open_painter: OpenPainter | None = None,
) -> Tally:
    """Write any OME-Zarr image below the runner's folder. Returns the tally of its pixels, if they are labels.

    `open_painter` gives the same labels as `open_reader`, on a GPU.
    """
    open_painter = (open_painter or partial(from_host, open_reader=open_reader)) if can_be_packed(layer) else None
    shards = layer.levels[0].shards
    blank, size = _blank_shards(runner, shards)
    task = partial(_write_first, layer=layer, blank=blank, open_reader=open_reader, open_painter=open_painter)
    written = runner.complete(stage, task, len(shards), partial(_pixels, shards), _key(layer, 0), size)
    for number, levels in enumerate(layer.passes[1:], 1):
        shards, task = layer.levels[levels.start].shards, partial(_write_coarser, layer=layer, number=number)
        runner.complete("pyramid", task, len(shards), partial(_pixels, shards), _key(layer, number))
    runner.complete(stage, partial(_write_metadata, layer=layer), 1, key=_key(layer, "metadata"), here=True)
    return Tally.total(facts["tally"] for facts in written.facts)


def assembler(block: Box, channels: int, dtype: str, pieces: Iterable[tuple[Box, np.ndarray]]) -> ReadBox:
    """A reader of a block that is put together from boxes and their pixels, and is 0 elsewhere."""
    out = np.zeros((channels, *block.shape), dtype)
    for box, pixels in pieces:
        reader_of(out, block)(box & block)[:] = reader_of(pixels, box)(box & block)
    return reader_of(out, block)


def _blank_shards(runner: StageRunner, shards: Grid) -> tuple[np.ndarray, int]:
    """Which shards mean shift found to be all masked, and the most memory that the labels of one shard take."""
    blank, size = np.zeros(len(shards), bool), 0
    if runner.fragments is not None:
        chunks = runner.context.plan.chunks
        counts = runner.fragments.reshape(*chunks.counts, 2)
        for index in range(len(shards)):
            box = shards.box(index)
            spans = (slice(a // c, ceil_div(b, c)) for a, b, c in zip(box.start, box.stop, chunks.cell, strict=True))
            fragments, runs = counts[tuple(spans)].reshape(-1, 2).T
            blank[index], size = not fragments.any(), max(size, int(12 * runs.sum() + 64 * fragments.max()))
    return blank, size


def _pixels(shards: Grid, index: int) -> int:
    return shards.box(index).size


def _key(layer: LayerWriter, step: int | str) -> str:
    return f"{layer.path.name}-{step}"


def _write_first(
    context: TaskContext,
    index: int,
    layer: LayerWriter,
    blank: np.ndarray,
    open_reader: OpenReader,
    open_painter: OpenPainter | None,
) -> None:
    """A task: a shard of each of the finest levels. Its piece has its pixels of the level after those."""
    block, outputs = layer.levels[0].shards.box(index), OutputWriter(context.folder)
    written: tuple[np.ndarray | None, Tally] | None = (None, Tally(0, 0)) if blank[index] else None
    if written is None and open_painter and isinstance(backend := get_backend(context.device), Packer):
        with suppress(DeviceMemoryError):  # then the host does it
            written = pack_shard(backend, open_painter(context, backend, block), layer, index, outputs)
    if written is None:
        read, tallies = open_reader(context, block), []

        def read_and_tally(box: Box) -> np.ndarray:
            pixels = np.ascontiguousarray(read(box))
            tallies.append(_tally(pixels.reshape(-1)))
            return pixels

        below = layer.write_shards(outputs, layer.passes[0], index, read if layer.channels else read_and_tally)
        written = below, Tally.total(tallies)
    arrays = {} if written[0] is None else {"next": written[0]}
    context.scratch.write(_key(layer, 0), index, arrays, files=outputs.written, tally=written[1])


@jit
def _tally(labels: np.ndarray) -> tuple[int, np.uint64]:
    """As `Tally.of_pixels`, in one pass."""
    count, total = 0, np.uint64(0)
    for index in range(len(labels)):
        count, total = count + (labels[index] != 0), total + np.uint64(labels[index])
    return count, total


def _write_coarser(context: TaskContext, index: int, layer: LayerWriter, number: int) -> None:
    """A task: a shard of each level of a later pass, from the pixels that the pass before it left."""
    levels, outputs = layer.passes[number], OutputWriter(context.folder)
    finer, level = layer.levels[levels.start - 1 : levels.start + 1]
    block, sides = level.shards.box(index), zip(finer.shard, finer.step, level.step, strict=True)
    left = Grid(level.shape, vec(max(side * step // coarser, 1) for side, step, coarser in sides))
    stored = ((left.box(i), context.scratch.open(_key(layer, number - 1), i)) for i in left.overlapping(block))
    pieces = ((box, piece["next"]) for box, piece in stored if "next" in piece)
    below = layer.write_shards(outputs, levels, index, assembler(block, layer.channels or 1, layer.dtype, pieces))
    context.scratch.write(_key(layer, number), index, {} if below is None else {"next": below}, files=outputs.written)


def _write_metadata(context: TaskContext, _: int, layer: LayerWriter) -> None:
    outputs = OutputWriter(context.folder)
    layer.finish(outputs)
    context.scratch.write(_key(layer, "metadata"), 0, {}, files=outputs.written)
