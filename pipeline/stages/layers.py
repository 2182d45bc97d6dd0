"""Write an OME-Zarr layer and its pyramid. Tasks follow shards, not chunks, so each file has one writer."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from pipeline.geometry import Box, Grid, vec
from pipeline.results.omezarr import Layer, ReadBox, reader_of
from pipeline.stages.job import Job, Run

# Called once for each block of level 0, on a worker. It is pickled, so it is a module's function or a partial of one.
OpenReader = Callable[[Job, Box], ReadBox]


def write_layer(run: Run, layer: Layer, open_reader: OpenReader, stage: str = "write") -> None:
    for number, levels in enumerate(layer.passes):
        shards = layer.levels[levels.start].shards
        task = partial(_write, layer=layer, number=number, open_reader=open_reader)
        pixels = partial(_pixels, shards)
        run.complete("pyramid" if number else stage, task, len(shards), pixels, key=_key(layer, number))
    layer.finish()


def assembler(block: Box, channels: int, dtype: str, pieces: Iterable[tuple[Box, np.ndarray]]) -> ReadBox:
    """A reader of a block that is put together from boxes and their pixels, and is 0 elsewhere."""
    out = np.zeros((channels, *block.shape), dtype)
    for box, pixels in pieces:
        reader_of(out, block)(box & block)[:] = reader_of(pixels, box)(box & block)
    return reader_of(out, block)


def _pixels(shards: Grid, index: int) -> int:
    return shards.box(index).size


def _key(layer: Layer, number: int) -> str:
    return f"{layer.path.name}-{number}"


def _write(job: Job, index: int, layer: Layer, number: int, open_reader: OpenReader) -> None:
    """A task leaves in scratch its pixels of the level that the next pass starts with."""
    levels = layer.passes[number]
    level = layer.levels[levels.start]
    block = level.shards.box(index)
    if number == 0:
        read = open_reader(job, block)
    else:
        finer = layer.levels[levels.start - 1]
        left = Grid(
            level.shape,
            vec(max(side * a // b, 1) for side, a, b in zip(finer.shard, finer.step, level.step, strict=True)),
        )
        pieces = ((left.box(i), job.scratch.open(_key(layer, number - 1), i)["next"]) for i in left.overlapping(block))
        read = assembler(block, layer.channels or 1, layer.dtype, pieces)
    below = layer.write_shards(levels, index, read)
    job.scratch.write(_key(layer, number), index, {} if below is None else {"next": below})
