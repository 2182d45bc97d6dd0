"""A core's parts, their runs and their sums, on a GPU."""

import numpy as np

from pipeline.algorithms.runs import WORD, Runs
from pipeline.algorithms.sums import SumLayout
from pipeline.backends.base import Features, Field, Parts
from pipeline.backends.gpu.links import components
from pipeline.backends.gpu.runtime import Buffer, Program, Runtime, c_type
from pipeline.geometry import Box, ceil_div


def label_core(
    runtime: Runtime, features: Features, filtered: Buffer, links: Buffer, field: Field, layout: SumLayout
) -> Parts:
    core, inner = field.core, field.inner
    sizes = ("channels", "ndim", "value_limbs", "square_limbs", "width")
    columns = ("features_at", "values_at", "squares_at", "lowest_at", "highest_at")
    defines = {name.upper(): getattr(layout, name) for name in (*sizes, *columns)}
    program = runtime.program("labels.cu", AXES=links.shape[3], PIXEL=c_type(features.pixels.dtype), **defines)
    parent = components(runtime, filtered, links, inner)

    words = Box.of((*core.shape[:2], ceil_div(core.shape[2], WORD)))
    starts, roots = runtime.empty(words.shape, np.uint32), runtime.empty(words.size, np.uint32)
    before = runtime.empty(words.size, np.uint64)
    group_totals = runtime.empty(ceil_div(words.size, program.threads), np.uint64)
    runtime.launch(program, "mark_words", words.size, parent, core.shape, starts, roots, before, group_totals)
    totals = runtime.download(group_totals)
    running = np.cumsum(totals)
    parts, runs = divmod(int(running[-1]), 2**32)

    values, places = runtime.empty(runs, np.uint32), runtime.empty(runs, np.uint32)
    firsts, sums = runtime.empty(parts, np.int64), runtime.zeros((parts, layout.width), np.int64)
    where = parent, core.shape, core.start
    counts = starts, roots, before, runtime.upload(running - totals)
    runtime.launch(program, "write_runs", core.size, *where, field.image, *counts, values, places, firsts, sums)

    per_grid = runtime.upload((1 / np.array(layout.grids)).astype(np.int32 if layout.value_limbs == 1 else np.float64))
    in_field = field.box.shape, inner.start
    in_window = field.window.shape, core.within(field.window).start
    images = filtered, *in_field, features.pixels, *in_window
    runtime.launch(program, "add_runs", runs, values, places, runs, starts, *where, *images, per_grid, sums)

    crossings = _crossings(runtime, program, links, inner)
    encoded = Runs(runtime.download(starts), runtime.download(values))
    return Parts(encoded, runtime.download(firsts), runtime.download(sums), crossings)


def _crossings(runtime: Runtime, program: Program, links: Buffer, core: Box) -> tuple[np.ndarray, ...]:
    flat_axes = 3 - links.shape[3]
    faces = [core.layer(axis, 0) for axis in range(3)]
    ends = np.cumsum([face.size for face in faces[flat_axes:]])
    joined = runtime.empty(int(ends[-1]), bool)
    runtime.launch(program, "copy_crossings", int(ends[-1]), links, links.shape[:3], core.start, core.shape, joined)
    linked = np.split(runtime.download(joined), ends[:-1])
    return tuple(
        linked[axis - flat_axes].reshape(face.shape) if axis >= flat_axes else np.broadcast_to(False, face.shape)
        for axis, face in enumerate(faces)
    )
