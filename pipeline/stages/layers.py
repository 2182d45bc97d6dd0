"""Write an OME-Zarr layer and its pyramid. Tasks follow shards, not chunks, so each file has one writer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from pipeline.algorithms.backend import Packer, Tiles
from pipeline.algorithms.run_lengths import LabelledChunk
from pipeline.backends import get_backend
from pipeline.base.geometry import Box, Grid, vec
from pipeline.results.layers import REGIONS, Layer
from pipeline.results.omezarr import LayerWriter, ReadBox, reader_of
from pipeline.results.segmentation import Segmentation
from pipeline.stages.runner import StageRunner, TaskContext

# Called once for each block of level 0, on a worker. It is pickled, so it is a module's function or a partial of one.
OpenReader = Callable[[TaskContext, Box], ReadBox]
OpenRuns = Callable[[TaskContext, Box], list[LabelledChunk]]


@dataclass(frozen=True)
class NumberedLayer:
    """A finished layer of labels 1..N, for the stages that build on it."""

    stored: Segmentation
    count: int
    open_labels: OpenReader


def label_dtype(count: int) -> str:
    """The type of a layer with so many labels."""
    return "uint32" if count < 2**32 else "uint64"


def paint(
    runner: StageRunner, layer: Layer, dtype: str, open_reader: OpenReader, open_runs: OpenRuns | None = None
) -> None:
    """Write a layer of the result."""
    image = runner.context.plan.image
    channels = None if layer.holds_labels else image.channels
    writer = LayerWriter(layer.path(runner.context.folder), image, dtype, runner.ome_zarr, channels)
    write_layer(runner, writer, open_reader, "write" if layer == REGIONS else layer.name, open_runs)


def write_layer(
    runner: StageRunner,
    layer: LayerWriter,
    open_reader: OpenReader,
    stage: str = "write",
    open_runs: OpenRuns | None = None,
) -> None:
    """`open_runs` gives the same labels as `open_reader`, in the form that a GPU compresses."""
    open_runs = open_runs if (layer.dtype, layer.version) == ("uint32", "0.5") else None
    for number, levels in enumerate(layer.passes):
        shards = layer.levels[levels.start].shards
        task = partial(_write, layer=layer, number=number, open_reader=open_reader, open_runs=open_runs)
        pixels = partial(_pixels, shards)
        runner.complete("pyramid" if number else stage, task, len(shards), pixels, key=_key(layer, number))
    layer.finish()


def assembler(block: Box, channels: int, dtype: str, pieces: Iterable[tuple[Box, np.ndarray]]) -> ReadBox:
    """A reader of a block that is put together from boxes and their pixels, and is 0 elsewhere."""
    out = np.zeros((channels, *block.shape), dtype)
    for box, pixels in pieces:
        reader_of(out, block)(box & block)[:] = reader_of(pixels, box)(box & block)
    return reader_of(out, block)


def _pixels(shards: Grid, index: int) -> int:
    return shards.box(index).size


def _key(layer: LayerWriter, number: int) -> str:
    return f"{layer.path.name}-{number}"


def _write(
    context: TaskContext,
    index: int,
    layer: LayerWriter,
    number: int,
    open_reader: OpenReader,
    open_runs: OpenRuns | None,
) -> None:
    """A task leaves in scratch its pixels of the level that the next pass starts with."""
    levels = layer.passes[number]
    block = layer.levels[levels.start].shards.box(index)
    if number:
        below = layer.write_shards(levels, index, _read_left(context, layer, number, block))
    elif open_runs and isinstance(backend := get_backend(context.device), Packer):
        pieces, tiles = (
            open_runs(context, block),
            [Tiles(level.step, level.tiles) for level in layer.levels[: levels.stop]],
        )
        next_step = layer.levels[levels.stop].step if len(layer.passes) > 1 else None
        with backend.stream():
            frames, coarse = backend.pack(pieces, block, tiles, next_step)
        for level in levels:
            layer.store(level, layer.levels[level].shards.position(index), frames[level])
        below = None if coarse is None else coarse[None]
    else:
        below = layer.write_shards(levels, index, open_reader(context, block))
    context.scratch.write(_key(layer, number), index, {} if below is None else {"next": below})


def _read_left(context: TaskContext, layer: LayerWriter, number: int, block: Box) -> ReadBox:
    """A reader of what the pass before this one left for a block."""
    start = layer.passes[number].start
    finer, level = layer.levels[start - 1 : start + 1]
    sides = zip(finer.shard, finer.step, level.step, strict=True)
    left = Grid(level.shape, vec(max(side * step // coarser, 1) for side, step, coarser in sides))
    pieces = ((left.box(i), context.scratch.open(_key(layer, number - 1), i)["next"]) for i in left.overlapping(block))
    return assembler(block, layer.channels or 1, layer.dtype, pieces)
