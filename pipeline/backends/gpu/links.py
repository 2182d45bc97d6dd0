"""The region rule on a GPU, in rounds like those of Borůvka's algorithm. They give the links that Kruskal's gives."""

import math
from functools import partial

import numpy as np

from pipeline.algorithms.backend import ChunkBoxes
from pipeline.algorithms.meanshift import MeanShift
from pipeline.algorithms.run_lengths import WORD
from pipeline.backends.gpu.arguments import Buffer
from pipeline.backends.gpu.runtime import Runtime
from pipeline.base.geometry import Box, Grid, vec

# The entries of `state`, which the kernels write and the host reads: whether the halo may be too narrow, the number of
# heavy edges, and from there on the number of edges left in each round.
_IN_DOUBT, _HEAVY_COUNT, _FIRST_COUNT = range(3)
_TILES = {2: (1, 32, 32), 3: (8, 8, 16)}
_ROUNDS = 16  # queued before the host reads the edge count again; tissue takes about 30


def components(runtime: Runtime, filtered: Buffer, links: Buffer, box: Box) -> Buffer:
    """The connected components of the links within a box: each pixel's union-find root, or -1 where masked.

    A root is its component's first pixel.
    """
    program = runtime.program("components.cu", AXES=links.shape[3], WORD=WORD)
    parent = runtime.empty(box.shape, np.int32)
    common = {"links": links, "extended": links.shape[:3], "start": box.start, "shape": box.shape, "parent": parent}
    runtime.launch(program, "start_components", box.size, filtered=filtered, **common)
    runtime.launch(program, "join_components", box.size, **common)
    runtime.launch(program, "flatten_components", box.size, count=box.size, parent=parent)
    return parent


def find_links(runtime: Runtime, filtered: Buffer, boxes: ChunkBoxes, meanshift: MeanShift) -> Buffer | None:
    """The links of the extended box, or None if the halo is too narrow to be sure of the core's links."""
    shape, pixels, axes, min_size = boxes.extended.shape, boxes.extended.size, meanshift.axes, meanshift.min_size
    defines = {"CHANNELS": filtered.shape[0], "AXES": axes, "IN_DOUBT": _IN_DOUBT, "HEAVY_COUNT": _HEAVY_COUNT}
    program = runtime.program("links.cu", threads=128, **defines)
    launch = partial(runtime.launch, program)
    links, weights = runtime.empty((*shape, axes), np.uint8), runtime.empty((*shape, axes), np.uint32)
    image = {"filtered": filtered, "shape": shape}
    launch("link_close", pixels, **image, link_weight=meanshift.link_weight, links=links, weights=weights)
    if min_size <= 1:
        return links

    parent = components(runtime, filtered, links, Box.of(shape))
    nodes = runtime.empty((pixels, 2), np.uint64)
    inside, regions = boxes.inside_rim(axes), {"nodes": nodes, "min_size": min_size}
    rim = {"inside_start": inside.start, "inside_shape": inside.shape}
    launch("start_nodes", pixels, parent=parent, count=pixels, nodes=nodes)
    launch("measure_regions", pixels, parent=parent, shape=shape, **rim, **regions)

    tiles = Grid(shape, vec(map(min, _TILES[axes], shape)))
    items, room = len(tiles) * program.threads, math.prod(tiles.cell) * axes
    edges = runtime.empty((len(tiles) * room, 2), np.uint64)
    lists = {"edges": edges, "counts": runtime.empty(len(tiles), np.int32), "room": room}
    state = runtime.zeros(_FIRST_COUNT + 1, np.int32)
    graph = {"weights": weights, "parent": parent, "shape": shape, "tile": tiles.cell, "tiles": tiles.counts}
    launch("list_edges", items, **graph, **lists, **regions, state=state, count_at=_FIRST_COUNT)
    reported = runtime.download(state).tolist()
    if heavy_count := reported[_HEAVY_COUNT]:
        # Edges over 700 range radii long are rare, and their weights do not fit a key. Their ranks do.
        heavy = runtime.empty((heavy_count, 2), np.uint64)
        launch("find_heavy_edges", items, **lists, **image, heavy=heavy, found=runtime.zeros(1, np.int32))
        ranked = runtime.download(heavy).copy()
        ranked[:, 0] = np.unique(ranked[:, 0], return_inverse=True)[1]
        launch("rank_heavy_edges", heavy_count, heavy=runtime.upload(ranked), count=heavy_count, edges=edges)

    core = {"shape": shape, "core_start": boxes.inner.start, "core_shape": boxes.inner.shape}
    while reported[-1]:  # the edges left after the last round
        state = runtime.zeros(_FIRST_COUNT + _ROUNDS, np.int32)
        for count_at in range(_FIRST_COUNT, _FIRST_COUNT + _ROUNDS):
            launch("offer_edges", items, **lists, **regions, state=state, count_at=count_at)
            launch("choose_edges", items, **lists, **core, nodes=nodes, links=links, state=state)
            launch("settle_regions", items, **lists, **regions)
        reported = runtime.download(state).tolist()
        if reported[_IN_DOUBT]:
            return None
    return links
