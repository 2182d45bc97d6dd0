"""The region rule on a GPU, in rounds like those of Borůvka's algorithm. They give the links that Kruskal's gives."""

import math

import numpy as np

from pipeline.algorithms.backend import ChunkBoxes
from pipeline.algorithms.meanshift import MeanShift
from pipeline.backends.gpu.runtime import Buffer, Runtime
from pipeline.base.geometry import Box, Grid, vec

_FIRST_COUNT = 2  # where the edge counts start in `state`
_TILES = {2: (1, 32, 32), 3: (8, 8, 16)}
_ROUNDS = 16  # queued between two looks at the edge count; tissue takes about 30


def components(runtime: Runtime, filtered: Buffer, links: Buffer, box: Box) -> Buffer:
    """The connected components of the links within a box: each pixel's union-find root, or -1 where masked.

    A root is its component's first pixel.
    """
    program = runtime.program("components.cu", AXES=links.shape[3])
    parent = runtime.empty(box.shape, np.int32)
    where = links, links.shape[:3], box.start, box.shape, parent
    runtime.launch(program, "start_components", box.size, filtered, *where)
    runtime.launch(program, "join_components", box.size, *where)
    runtime.launch(program, "flatten_components", box.size, box.size, parent)
    return parent


def find_links(runtime: Runtime, filtered: Buffer, boxes: ChunkBoxes, meanshift: MeanShift) -> Buffer | None:
    """The links of the extended box, or None if the halo is too narrow to be sure of the core's links."""
    shape, pixels, axes, min_size = boxes.extended.shape, boxes.extended.size, meanshift.axes, meanshift.min_size
    program = runtime.program("links.cu", threads=128, CHANNELS=filtered.shape[0], AXES=axes)
    links, weights = runtime.empty((*shape, axes), np.uint8), runtime.empty((*shape, axes), np.uint32)
    runtime.launch(program, "link_close", pixels, filtered, shape, np.uint64(meanshift.link_weight), links, weights)
    if min_size <= 1:
        return links

    parent = components(runtime, filtered, links, Box.of(shape))
    nodes = runtime.empty((pixels, 2), np.uint64)
    inside, core = boxes.inside_rim(axes), boxes.inner
    runtime.launch(program, "start_nodes", pixels, parent, pixels, nodes)
    runtime.launch(program, "measure_regions", pixels, parent, shape, inside.start, inside.shape, min_size, nodes)

    tiles = Grid(shape, vec(map(min, _TILES[axes], shape)))
    items, room = len(tiles) * program.threads, math.prod(tiles.cell) * axes
    edges = runtime.empty((len(tiles) * room, 2), np.uint64)
    lists = edges, runtime.empty(len(tiles), np.int32), room
    state = runtime.zeros(_FIRST_COUNT + 1, np.int32)
    where = weights, parent, shape, tiles.cell, tiles.counts
    runtime.launch(program, "list_edges", items, *where, *lists, nodes, min_size, state, _FIRST_COUNT)
    _, heavy_count, count = runtime.download(state).tolist()
    if heavy_count:
        # Edges over 700 range radii long are rare, and their weights do not fit a key. Their ranks do.
        heavy = runtime.empty((heavy_count, 2), np.uint64)
        runtime.launch(program, "find_heavy_edges", items, *lists, filtered, shape, heavy, runtime.zeros(1, np.int32))
        ranked = runtime.download(heavy).copy()
        ranked[:, 0] = np.unique(ranked[:, 0], return_inverse=True)[1]
        runtime.launch(program, "rank_heavy_edges", heavy_count, runtime.upload(ranked), heavy_count, edges)

    while count:
        state = runtime.zeros(_FIRST_COUNT + _ROUNDS, np.int32)
        for count_at in range(_FIRST_COUNT, _FIRST_COUNT + _ROUNDS):
            runtime.launch(program, "offer_edges", items, *lists, nodes, min_size, state, count_at)
            runtime.launch(program, "choose_edges", items, *lists, nodes, shape, core.start, core.shape, links, state)
            runtime.launch(program, "settle_regions", items, *lists, nodes, min_size)
        in_doubt, *_, count = runtime.download(state).tolist()
        if in_doubt:
            return None
    return links
