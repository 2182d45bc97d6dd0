"""Write an OME-Zarr layer and its pyramid. Tasks follow shards, not chunks, so each file has one writer."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from pipeline.algorithms.runs import LabelledRuns
from pipeline.backends import get_backend
from pipeline.backends.base import Packer, Tiles
from pipeline.geometry import Box, Grid, vec
from pipeline.results.omezarr import Layer, ReadBox, reader_of
from pipeline.stages.job import Job, Run

# Called once for each block of level 0, on a worker. It is pickled, so it is a module's function or a partial of one.
OpenReader = Callable[[Job, Box], ReadBox]
OpenRuns = Callable[[Job, Box], list[LabelledRuns]]


def write_layer(
    run: Run, layer: Layer, open_reader: OpenReader, stage: str = "write", open_runs: OpenRuns | None = None
) -> None:
    """`open_runs` gives the same labels as `open_reader`, in the form that a GPU compresses."""
    open_runs = open_runs if (layer.dtype, layer.version) == ("uint32", "0.5") else None
    for number, levels in enumerate(layer.passes):
        shards = layer.levels[levels.start].shards
        task = partial(_write, layer=layer, number=number, open_reader=open_reader, open_runs=open_runs)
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


def _write(
    job: Job, index: int, layer: Layer, number: int, open_reader: OpenReader, open_runs: OpenRuns | None
) -> None:
    """A task leaves in scratch its pixels of the level that the next pass starts with."""
    levels = layer.passes[number]
    block = layer.levels[levels.start].shards.box(index)
    if number:
        below = layer.write_shards(levels, index, _read_left(job, layer, number, block))
    elif open_runs and isinstance(backend := get_backend(job.device), Packer):
        pieces, tiles = open_runs(job, block), [Tiles(level.step, level.tiles) for level in layer.levels[: levels.stop]]
        next_step = layer.levels[levels.stop].step if len(layer.passes) > 1 else None
        with backend.turn():
            frames, coarse = backend.pack(pieces, block, tiles, next_step)
        for level in levels:
            layer.store(level, layer.levels[level].shards.position(index), frames[level])
        below = None if coarse is None else coarse[None]
    else:
        below = layer.write_shards(levels, index, open_reader(job, block))
    job.scratch.write(_key(layer, number), index, {} if below is None else {"next": below})


def _read_left(job: Job, layer: Layer, number: int, block: Box) -> ReadBox:
    """A reader of what the pass before this one left for a block."""
    start = layer.passes[number].start
    finer, level = layer.levels[start - 1 : start + 1]
    sides = zip(finer.shard, finer.step, level.step, strict=True)
    left = Grid(level.shape, vec(max(side * step // coarser, 1) for side, step, coarser in sides))
    pieces = ((left.box(i), job.scratch.open(_key(layer, number - 1), i)["next"]) for i in left.overlapping(block))
    return assembler(block, layer.channels or 1, layer.dtype, pieces)
