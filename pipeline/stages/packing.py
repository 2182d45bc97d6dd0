"""Have a GPU paint a shard's labels, and compress them with their pyramid levels."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from pipeline.algorithms.backend import DeviceArray, Packer, Tiles
from pipeline.algorithms.run_lengths import LabelledChunk
from pipeline.base.geometry import Box
from pipeline.results.manifest import OutputWriter
from pipeline.results.omezarr import LayerWriter, ReadBox
from pipeline.results.tally import Tally
from pipeline.stages.runner import TaskContext

Painter = Callable[[], DeviceArray]  # it gives a block's labels on the device, and is called within a stream

# Each is called once for each block of level 0, on a worker. It is pickled, so it is a module's function or a partial.
OpenReader = Callable[[TaskContext, Box], ReadBox]
OpenChunks = Callable[[TaskContext, Box], list[LabelledChunk]]
OpenPainter = Callable[[TaskContext, Packer, Box], Painter]


def can_be_packed(layer: LayerWriter) -> bool:
    """Whether a GPU can write the shards of a layer's first pass."""
    itemsize = np.dtype(layer.dtype).itemsize
    fills_words = all(math.prod(layer.levels[level].tile) * itemsize % 4 == 0 for level in layer.passes[0])
    return layer.channels is None and layer.version == "0.5" and itemsize <= 4 and fills_words


def from_runs(context: TaskContext, backend: Packer, block: Box, open_chunks: OpenChunks) -> Painter:
    """An `OpenPainter` for run-length encoded labels."""
    chunks = open_chunks(context, block)
    for chunk in chunks:
        _ = chunk.runs.first_runs  # it is cached, and counting it must not hold a stream
    return partial(backend.paint_runs, chunks, block)


def from_host(context: TaskContext, backend: Packer, block: Box, open_reader: OpenReader) -> Painter:
    """An `OpenPainter` for labels that the host paints."""
    return partial(backend.to_device, open_reader(context, block)(block)[0])


def pack_shard(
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
