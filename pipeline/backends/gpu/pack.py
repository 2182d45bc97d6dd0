"""Paint, sample and compress final labels on a GPU. On the host this costs about as much as decoding the image did."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from pipeline.algorithms.backend import Frames, Tiles
from pipeline.algorithms.run_lengths import LabelledChunk
from pipeline.backends.gpu import zstd
from pipeline.backends.gpu.runtime import Buffer, Program, Runtime
from pipeline.base.geometry import Box, Grid, Vec, ceil_div, vec

_ROOM = 8 * zstd.BLOCK  # a label takes 4 bytes as a literal, and under 7 as a sequence of its own


def pack(
    runtime: Runtime, pieces: Iterable[LabelledChunk], block: Box, levels: Sequence[Tiles], next_step: Vec | None
) -> tuple[list[Frames], np.ndarray | None]:
    """Paint a block of uint32 labels, and compress the tiles of each level. See `Packer.pack`."""
    sizes = {"BLOCK": zstd.BLOCK, "ACCURACY": zstd.ACCURACY, "CODES": zstd.CODES, "HEADER_BYTES": len(zstd.HEADER)}
    program = runtime.program("pack.cu", ROOM=_ROOM, **sizes)
    labels = runtime.empty(block.shape, np.uint32)
    for piece in pieces:
        runs, shared = piece.runs, piece.box & block
        source = runtime.upload(runs.starts), runtime.upload(runs.first_runs), runs.starts.shape
        values = runtime.upload(runs.values), runtime.upload(piece.labels)
        where = shared.within(piece.box).start, shared.shape, labels, block.shape, shared.within(block).start
        runtime.launch(program, "paint_runs", shared.size, *source, *values, *where)

    def sampled(step: Vec) -> Vec:
        return vec(map(ceil_div, block.shape, step))

    grids = [Grid(sampled(level.step), level.grid.cell) for level in levels]
    firsts = [0, *itertools.accumulate(len(grid) * math.prod(grid.cell) for grid in grids)]
    tiles, blocks = runtime.empty(firsts[-1], np.uint32), []
    for level, grid, first in zip(levels, grids, firsts, strict=False):
        size, (_, height, width) = math.prod(grid.cell), grid.cell
        cutting = labels, block.shape, level.step, grid.cell, grid.counts, tiles, first
        runtime.launch(program, "cut_tiles", len(grid) * size, *cutting)
        tile, start = np.meshgrid(first + size * np.arange(len(grid)), np.arange(0, size, zstd.BLOCK), indexing="ij")
        blocks.append(np.column_stack(np.broadcast_arrays(tile.ravel(), size, width, height * width, start.ravel())))
    coarse = None
    if next_step is not None:
        shape = sampled(next_step)
        coarse = runtime.empty(shape, np.uint32)
        runtime.launch(
            program, "cut_tiles", math.prod(shape), labels, block.shape, next_step, shape, (1, 1, 1), coarse, 0
        )

    frames = iter(_encode(runtime, program, tiles, np.concatenate(blocks).astype(np.int32)))
    by_level = []
    for level in levels:
        numbers = level.grid.overlapping(Box.of(sampled(level.step)))
        by_level.append({number: frame for number, frame in zip(numbers, frames, strict=False) if frame})
    return by_level, None if coarse is None else runtime.download(coarse)


def _encode(runtime: Runtime, program: Program, tiles: Buffer, blocks: np.ndarray) -> list[memoryview | None]:
    """Each tile's Zstandard frame, or None if the tile is all 0. `blocks` has the rows of the kernel's `Block`."""
    count = len(blocks)
    encoded, signed_sizes = runtime.empty((count, _ROOM), np.uint8), runtime.empty(count, np.int32)
    tables = map(runtime.upload, (blocks, zstd.HEADER, zstd.TRANSITIONS, zstd.LENGTHS))
    outputs = runtime.empty((count, zstd.BLOCK), np.uint64), encoded, signed_sizes
    runtime.launch(dataclasses.replace(program, threads=1), "encode_blocks", count, tiles, *tables, *outputs)
    sizes = runtime.download(signed_sizes)
    ends = np.concatenate([[0], np.cumsum(np.abs(sizes))]).astype(np.int32)
    joined = runtime.empty(int(ends[-1]), np.uint8)
    runtime.launch(program, "join_blocks", count * program.threads, encoded, runtime.upload(ends), joined)
    data = runtime.download(joined).data
    starts = np.flatnonzero(blocks[:, -1] == 0)
    spans = zip(
        itertools.pairwise(ends[[*starts, count]].tolist()), np.maximum.reduceat(sizes, starts) > 0, strict=True
    )
    return [data[start:stop] if any_label else None for (start, stop), any_label in spans]
