"""Write OME-Zarr images and their pyramids. Tasks follow shards, not chunks, so each file has one writer.

Where it can, a GPU paints a shard's labels and compresses them with their pyramid levels.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from pipeline.algorithms.backend import DeviceArray, Packer, Tiles
from pipeline.backends import get_backend
from pipeline.base.device import DeviceMemoryError
from pipeline.base.errors import RunError
from pipeline.base.geometry import Box, Grid, ceil_div, vec
from pipeline.labels.runs import OpenChunks, read_painted
from pipeline.results.layers import REGIONS, Categories, Layer
from pipeline.results.omezarr import LayerReader, LayerWriter, ReadBox, reader_of
from pipeline.results.verify import Tally
from pipeline.store.files import Manifest, OutputWriter, StoredFile
from pipeline.tasks.runner import StageRunner, TaskContext

_COPY_TASKS, _COPIED_TOGETHER = 64, 8  # the most tasks for a folder, and the fewest files for a task

Painter = Callable[[], DeviceArray]  # it gives a block's labels on the device, and is called within a stream
# Each is called once for each block of level 0, on a worker. It is pickled, so it is a module's function or a partial.
OpenReader = Callable[[TaskContext, Box], ReadBox]
OpenPainter = Callable[[TaskContext, Packer, Box], Painter]


class Painted(NamedTuple):
    """A layer that is written."""

    layer: Layer
    files: Manifest
    tally: Tally | None  # of its pixels; a copy has none, since its checksums prove it
    categories: Categories = []  # noqa: RUF012 - it is never changed

    @property
    def reader(self) -> LayerReader:
        return LayerReader(self.files, self.layer.key)


def paint(
    runner: StageRunner,
    layer: Layer,
    dtype: str,
    open_reader: OpenReader,
    open_painter: OpenPainter | None = None,
    run_counts: np.ndarray | None = None,
) -> Painted:
    """Write a layer of the result. `run_counts` has each chunk's count of fragments and of runs, if it has runs."""
    image = runner.context.image
    writer = LayerWriter(layer.key, image, dtype, runner.ome_zarr, image.channels if layer.kind == "image" else None)
    stage = "write" if layer == REGIONS else layer.name
    tally = write_layer(runner, writer, stage, open_reader, open_painter, run_counts)
    return Painted(layer, runner.files.under(layer.key), tally)


def paint_runs(
    runner: StageRunner, layer: Layer, dtype: str, open_chunks: OpenChunks, run_counts: np.ndarray | None
) -> Painted:
    """Write a layer of the result from run-length encoded labels."""
    open_reader = partial(read_painted, open_chunks=open_chunks)
    open_painter = partial(_from_runs, open_chunks=open_chunks)
    return paint(runner, layer, dtype, open_reader, open_painter, run_counts)


def copy_layer(runner: StageRunner, layer: Layer, files: Manifest) -> Painted:
    """Take a layer of an earlier result into this one."""
    copy_files(runner, layer.key, files)
    return Painted(layer, runner.files.under(layer.key), None)


def copy_files(runner: StageRunner, folder: str, files: Manifest) -> None:
    """Copy a folder of an earlier result into this one."""
    listed, key = list(files.under(folder)), f"{folder}.copy"
    tasks = min(ceil_div(len(listed), _COPIED_TOGETHER), _COPY_TASKS)
    runner.complete("copy", partial(_copy, files=listed, tasks=tasks, key=key), tasks, key=key)


def check_tally(layer: Layer, painted: Tally | None, expected: Tally) -> None:
    """Refuse a layer whose pixels are not those that its table gives."""
    if painted not in (None, expected):
        raise RunError(
            f"the {layer.name} that were written do not agree with their table, so the result is not complete. "
            "Run the same command again; if that fails too, add --overwrite"
        )


def write_layer(
    runner: StageRunner,
    layer: LayerWriter,
    stage: str,
    open_reader: OpenReader,
    open_painter: OpenPainter | None = None,
    run_counts: np.ndarray | None = None,
) -> Tally:
    """Write any OME-Zarr image in the runner's store. Returns the tally of its pixels, if they are labels.

    `open_painter` gives the same labels as `open_reader`, on a GPU.
    """
    shards = layer.levels[0].shards
    size, blank = (0, None) if run_counts is None else _survey_shards(runner.context.chunks, run_counts, shards)
    painter = open_painter or partial(_from_host, open_reader=open_reader)
    task = partial(_write_first, layer=layer, open_reader=open_reader, open_painter=painter, blank=blank)
    written = runner.complete(stage, task, len(shards), partial(_pixels, shards), _key(layer, 0), size)
    for number, levels in enumerate(layer.passes[1:], 1):
        task, shards = partial(_write_coarser, layer=layer, number=number), layer.levels[levels.start].shards
        runner.complete("pyramid", task, len(shards), partial(_pixels, shards), _key(layer, number))
    runner.complete(stage, partial(_write_metadata, layer=layer), 1, key=_key(layer, "metadata"), on_client=True)
    return Tally.total(facts["tally"] for facts in written.facts)


def assembler(block: Box, channels: int, dtype: str, pieces: Iterable[tuple[Box, np.ndarray]]) -> ReadBox:
    """Make a reader of a block that is put together from boxes and their pixels, and is 0 elsewhere."""
    out = np.zeros((channels, *block.shape), dtype)
    for box, pixels in pieces:
        reader_of(out, block)(box & block)[:] = reader_of(pixels, box)(box & block)
    return reader_of(out, block)


def _copy(context: TaskContext, index: int, files: list[StoredFile], tasks: int, key: str) -> None:
    outputs = context.outputs()
    for file in files[index::tasks]:
        outputs.copy(file)
    context.scratch.write(key, index, {}, files=outputs.written)


def _survey_shards(chunks: Grid, run_counts: np.ndarray, shards: Grid) -> tuple[int, np.ndarray]:
    """Find the most memory that the labels of one shard take, and mark the shards whose chunks have no fragment."""
    counts = (run_counts.reshape(-1, 2)[list(chunks.overlapping(shards.box(index)))].T for index in range(len(shards)))
    runs, fragments = np.transpose([(runs.sum(), fragments.max()) for fragments, runs in counts])
    return int((12 * runs + 64 * fragments).max()), fragments == 0


def _pixels(shards: Grid, index: int) -> int:
    return shards.box(index).size


def _key(layer: LayerWriter, step: int | str) -> str:
    return f"{layer.key}.{step}"


def _write_first(
    context: TaskContext,
    index: int,
    layer: LayerWriter,
    open_reader: OpenReader,
    open_painter: OpenPainter,
    blank: np.ndarray | None,
) -> None:
    """A task: a shard of each of the finest levels. Its piece has the pixels of the level after those."""
    if blank is not None and blank[index]:  # as most of a slide is, under a mask
        context.scratch.write(_key(layer, 0), index, {}, tally=Tally(0, 0))
        return
    outputs, block = context.outputs(), layer.levels[0].shards.box(index)
    written = None
    if _can_be_packed(layer) and isinstance(backend := get_backend(context.device), Packer):
        with suppress(DeviceMemoryError):
            written = _pack_shard(backend, open_painter(context, backend, block), layer, index, outputs)
    below, tally = written or _encode_shard(open_reader(context, block), layer, index, outputs)
    arrays = {} if below is None else {"below": below}
    context.scratch.write(_key(layer, 0), index, arrays, files=outputs.written, tally=tally)


def _encode_shard(
    read: ReadBox, layer: LayerWriter, index: int, outputs: OutputWriter
) -> tuple[np.ndarray | None, Tally]:
    """Do the work of `_pack_shard` on the host."""
    tallies = []

    def read_and_tally(box: Box) -> np.ndarray:
        pixels = read(box)
        tallies.append(Tally.of_pixels(pixels))
        return pixels

    below = layer.write_shards(outputs, layer.passes[0], index, read if layer.channels else read_and_tally)
    return below, Tally.total(tallies)


def _write_coarser(context: TaskContext, index: int, layer: LayerWriter, number: int) -> None:
    """A task: a shard of each level of a later pass, from the pixels that the pass before it left."""
    levels, outputs = layer.passes[number], context.outputs()
    finer, level = layer.levels[levels.start - 1 : levels.start + 1]
    block, sides = level.shards.box(index), zip(finer.shard, finer.step, level.step, strict=True)
    left = Grid(level.shape, vec(max(side * step // coarser, 1) for side, step, coarser in sides))
    stored = ((left.box(i), context.scratch.open(_key(layer, number - 1), i)) for i in left.overlapping(block))
    pieces = ((box, piece["below"]) for box, piece in stored if "below" in piece)
    below = layer.write_shards(outputs, levels, index, assembler(block, layer.channels or 1, layer.dtype, pieces))
    context.scratch.write(_key(layer, number), index, {} if below is None else {"below": below}, files=outputs.written)


def _write_metadata(context: TaskContext, _: int, layer: LayerWriter) -> None:
    outputs = context.outputs()
    layer.finish(outputs)
    context.scratch.write(_key(layer, "metadata"), 0, {}, files=outputs.written)


def _can_be_packed(layer: LayerWriter) -> bool:
    """Whether a GPU can write the shards of a layer's first pass."""
    itemsize = np.dtype(layer.dtype).itemsize
    fills_words = all(math.prod(layer.levels[level].tile) * itemsize % 4 == 0 for level in layer.passes[0])
    return layer.channels is None and layer.version == "0.5" and itemsize <= 4 and fills_words


def _from_runs(context: TaskContext, backend: Packer, block: Box, open_chunks: OpenChunks) -> Painter:
    """An `OpenPainter` for run-length encoded labels."""
    chunks = open_chunks(context, block)
    for chunk in chunks:
        _ = chunk.runs.first_runs  # it is cached, and counting it must not hold a stream
    return partial(backend.paint_runs, chunks, block)


def _from_host(context: TaskContext, backend: Packer, block: Box, open_reader: OpenReader) -> Painter:
    """An `OpenPainter` for labels that the host paints."""
    return partial(backend.to_device, open_reader(context, block)(block)[0])


def _pack_shard(
    backend: Packer, painter: Painter, layer: LayerWriter, index: int, outputs: OutputWriter
) -> tuple[np.ndarray | None, Tally]:
    """Write a shard of each level of the first pass. Returns the next level's pixels, and the tally."""
    levels = layer.passes[0]
    tiles = [Tiles(level.step, level.tiles) for level in layer.levels[: levels.stop]]
    next_step = layer.levels[levels.stop].step if len(layer.passes) > 1 else None
    with backend.stream():
        frames, coarse, tally = backend.pack(painter(), tiles, next_step)
    for level in levels:
        layer.store(outputs, level, layer.levels[level].shards.position(index), frames[level])
    return None if coarse is None else coarse[None], Tally(*tally)
