"""The region rule on a GPU."""

import numpy as np

from pipeline.algorithms.meanshift import MeanShift
from pipeline.backends.base import Field
from pipeline.backends.gpu.runtime import Buffer, Program, Runtime
from pipeline.geometry import Box

_FIRST_COUNT = 2  # where the edge counts start in `state`
_ROUNDS = 8  # queued between two looks at the edge count


def components(runtime: Runtime, filtered: Buffer, links: Buffer, box: Box) -> Buffer:
    """For each pixel of a box, the first pixel that the links within the box connect it to; -1 where masked."""
    program = runtime.program("components.cu", AXES=links.shape[3])
    parent = runtime.empty(box.shape, np.int32)
    where = links, links.shape[:3], box.start, box.shape, parent
    runtime.launch(program, "start_components", box.size, filtered, *where)
    runtime.launch(program, "join_components", box.size, *where)
    runtime.launch(program, "flatten_components", box.size, box.size, parent)
    return parent


def link_field(runtime: Runtime, filtered: Buffer, field: Field, meanshift: MeanShift) -> Buffer | None:
    shape, pixels, axes, min_size = field.box.shape, field.box.size, meanshift.axes, meanshift.min_size
    program = runtime.program("links.cu", CHANNELS=filtered.shape[0], AXES=axes)
    links, weights = runtime.empty((*shape, axes), np.uint8), runtime.empty((*shape, axes), np.uint32)
    runtime.launch(program, "link_close", pixels, filtered, shape, np.uint64(meanshift.link_weight), links, weights)
    if min_size <= 1:
        return links

    parent = components(runtime, filtered, links, Box.of(shape))
    sizes, on_rim = runtime.zeros(pixels, np.int32), runtime.zeros(pixels, np.uint8)
    best, target = runtime.empty(pixels, np.uint64), runtime.empty(pixels, np.int32)
    inside, core = field.inside_rim(axes), field.inner
    regions = parent, shape, inside.start, inside.shape, min_size, sizes, on_rim, best
    runtime.launch(program, "measure_regions", pixels, *regions)

    edges, spare = (runtime.empty((pixels * axes, 2), np.uint64) for _ in range(2))
    state = runtime.zeros(_FIRST_COUNT + 1, np.int32)
    listing = filtered, weights, parent, sizes, shape, min_size, edges, spare, state, _FIRST_COUNT
    runtime.launch(program, "list_edges", pixels, *listing)
    _, heavy_count, count = runtime.download(state).tolist()
    if heavy_count:
        _rank_heavy_edges(runtime, program, runtime.download(spare, heavy_count), edges)

    while count:
        state = runtime.upload(np.array([0, 0, count] + [0] * _ROUNDS, np.int32))
        items = runtime.filling(count)
        for count_at in range(_FIRST_COUNT + 1, _FIRST_COUNT + 1 + _ROUNDS):
            this_round = state, count_at
            runtime.launch(program, "offer_edges", items, edges, parent, sizes, min_size, spare, best, *this_round)
            edges, spare = spare, edges
            choice = edges, best, shape, core.start, core.shape, parent, sizes, on_rim, target, links
            runtime.launch(program, "choose_edges", items, *choice, *this_round)
            runtime.launch(program, "settle_regions", items, edges, target, min_size, sizes, best, *this_round)
        in_doubt, *_, count = runtime.download(state).tolist()
        if in_doubt:
            return None
    return links


def _rank_heavy_edges(runtime: Runtime, program: Program, heavy: np.ndarray, edges: Buffer) -> None:
    """Order the rare edges that are over 700 range radii long, whose weights do not fit a key."""
    heavy[:, 0] = np.unique(heavy[:, 0], return_inverse=True)[1]
    runtime.launch(program, "rank_heavy_edges", len(heavy), runtime.upload(heavy.copy()), len(heavy), edges)
