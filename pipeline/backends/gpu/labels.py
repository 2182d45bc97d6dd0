"""The labelling of a core on a GPU: its fragments, their run-length encoding, their sums and their contacts."""

import dataclasses
from typing import Any

import numpy as np

from pipeline.algorithms.backend import ChunkBoxes, Features, Fragments, Outlines
from pipeline.algorithms.run_lengths import WORD, RunLengths
from pipeline.algorithms.sums import LIMB_BITS, SumLayout
from pipeline.backends.gpu.links import components
from pipeline.backends.gpu.runtime import Buffer, Program, Runtime, c_type
from pipeline.backends.gpu.splitting import crop
from pipeline.base.geometry import Box, Vec, ceil_div
from pipeline.base.limits import MAX_AXIS

_THREADS = 128
_STAGE_BYTES = 2**15  # of shared memory, which every OpenCL GPU has

_SLOTS = {2: 6, 3: 20}  # of the hash table for each fragment, by the number of axes: about twice its contacts
_SPARE_SLOTS = 256


def label_core(
    runtime: Runtime, features: Features, filtered: Buffer, links: Buffer, boxes: ChunkBoxes, layout: SumLayout
) -> Fragments:
    """Label the core's fragments, add up their pixels, and download the result."""
    core, inner = boxes.core, boxes.inner
    parent = components(runtime, filtered, links, inner)
    program = _program(runtime, layout, links.shape[3], features.pixels.dtype)
    marks, roots, fragments, runs = _mark_runs(runtime, program, parent, core.shape)
    starts = marks["starts"]

    values, places = runtime.empty(runs, np.uint32), runtime.empty(runs, np.uint32)
    firsts, sums = runtime.empty(fragments, np.int64), runtime.zeros((fragments, layout.width), np.int64)
    runtime.launch(
        program,
        "write_runs",
        core.size,
        **marks,
        roots=roots,
        origin=core.start,
        image=boxes.image,
        values=values,
        places=places,
        firsts=firsts,
        sums=sums,
    )

    per_grid = runtime.upload((1 / np.array(layout.grids)).astype(np.int32 if layout.value_limbs == 1 else np.float64))
    runtime.launch(
        program,
        "add_runs",
        runs,
        values=values,
        places=places,
        runs=runs,
        starts=starts,
        parent=parent,
        core=core.shape,
        origin=core.start,
        filtered=filtered,
        extended=boxes.extended.shape,
        in_extended=inner.start,
        pixels=features.pixels,
        unfiltered=features.values,
        window=boxes.window.shape,
        in_window=core.within(boxes.window).start,
        per_grid=per_grid,
        sums=sums,
    )

    contacts = None
    if layout.for_objects:
        contacts = find_contacts(runtime, starts, values, places, core.shape, fragments, layout.ndim, links.shape[3])
    found = runtime.download_all([starts, values, firsts, sums, _crossings(runtime, program, links, inner)])
    return Fragments(
        RunLengths(*found[:2]), found[2], found[3], _split_by_axis(found[4], inner, links.shape[3]), contacts
    )


def outline(runtime: Runtime, numbers: Buffer, inner: Box, core: Box, count: int, layout: SumLayout) -> Outlines:
    """Encode a box of numbers, and find the places and the contacts of its things. The layout has no channels."""
    parent, program = crop(runtime, numbers, inner), _program(runtime, layout, layout.ndim, np.dtype(np.uint8))
    marks, _, _, runs = _mark_runs(runtime, program, parent, core.shape)
    starts, values, places = marks["starts"], runtime.empty(runs, np.uint32), runtime.empty(runs, np.uint32)
    runtime.launch(program, "write_numbers", core.size, **marks, values=values, places=places)
    empty = np.zeros((count, layout.width), np.int64)
    empty[:, layout.lowest_at : layout.highest_at] = MAX_AXIS
    sums = runtime.upload(empty)
    unread = dict.fromkeys(("filtered", "pixels", "unfiltered", "per_grid"), parent)
    nowhere = dict.fromkeys(("extended", "in_extended", "window", "in_window"), (0, 0, 0))
    encoding = {"values": values, "places": places, "runs": runs, "starts": starts, "parent": parent}
    runtime.launch(
        program, "add_runs", runs, **encoding, core=core.shape, origin=core.start, **unread, **nowhere, sums=sums
    )
    contacts = find_contacts(runtime, starts, values, places, core.shape, count, layout.ndim, layout.ndim)
    *encoded, found = runtime.download_all([starts, values, sums])
    return Outlines(RunLengths(*encoded), found, contacts)


def _program(runtime: Runtime, layout: SumLayout, axes: int, dtype: np.dtype) -> Program:
    sizes = ("channels", "ndim", "value_limbs", "square_limbs", "width")
    columns = ("features_at", "values_at", "squares_at", "unfiltered_at", "moments_at", "lowest_at", "highest_at")
    defines = {name.upper(): getattr(layout, name) for name in (*sizes, *columns)}
    defines |= {"WORD": WORD, "LIMB_BITS": LIMB_BITS, "EXTENDED": int(layout.for_objects)}
    defines |= {"FEATURES": int(layout.has_features), "STAGED": int(8 * _THREADS * (layout.width + 2) <= _STAGE_BYTES)}
    return runtime.program("labels.cu", threads=_THREADS, AXES=axes, PIXEL=c_type(dtype), **defines)


def _mark_runs(
    runtime: Runtime, program: Program, parent: Buffer, core: Vec
) -> tuple[dict[str, Any], Buffer, int, int]:
    """Find where runs start. Returns the arguments that place them, the marks of the roots, and the count of each."""
    words = Box.of((*core[:2], ceil_div(core[2], WORD)))
    starts, roots = runtime.empty(words.shape, np.uint32), runtime.empty(words.size, np.uint32)
    marks = {"parent": parent, "core": core, "starts": starts, "before": runtime.empty(words.size, np.uint64)}
    group_totals = runtime.empty(ceil_div(words.size, program.threads), np.uint64)
    runtime.launch(program, "mark_words", words.size, **marks, roots=roots, group_totals=group_totals)
    totals = runtime.download(group_totals)
    running = np.cumsum(totals)
    return marks | {"group_before": runtime.upload(running - totals)}, roots, *divmod(int(running[-1]), 2**32)


def _crossings(runtime: Runtime, program: Program, links: Buffer, core: Box) -> Buffer:
    """Mark the pixels of the core's last layer that link to the next chunk, axis after axis."""
    count = sum(core.section(axis, 0).size for axis in range(3 - links.shape[3], 3))
    joined = runtime.empty(count, bool)
    boxes = {"extended": links.shape[:3], "in_extended": core.start}
    runtime.launch(program, "copy_crossings", count, links=links, **boxes, core=core.shape, crossings=joined)
    return joined


def _split_by_axis(crossings: np.ndarray, core: Box, axes: int) -> tuple[np.ndarray, ...]:
    """Split the links across the chunk's border by axis."""
    flat_axes = 3 - axes
    faces = [core.section(axis, 0) for axis in range(3)]
    linked = np.split(crossings, np.cumsum([face.size for face in faces[flat_axes:-1]]))
    return tuple(
        linked[axis - flat_axes].reshape(face.shape) if axis >= flat_axes else np.broadcast_to(False, face.shape)
        for axis, face in enumerate(faces)
    )


def find_contacts(
    runtime: Runtime, starts: Buffer, values: Buffer, places: Buffer, core: Vec, fragments: int, ndim: int, axes: int
) -> np.ndarray | None:
    """Find a core's contacts, in any order. Returns None if they are so many that the host must find them."""
    program = runtime.program("contacts.cu", NDIM=ndim, AXES=axes, WORD=WORD)
    runs = values.shape[0]
    slots = min(_SLOTS[ndim] * fragments + _SPARE_SLOTS, 2**30)
    table = {"pairs": runtime.zeros(slots, np.uint64), "faces": runtime.zeros((slots, ndim), np.int32), "slots": slots}
    state, rows = runtime.zeros(2, np.int32), runtime.empty((slots, 2 + ndim), np.uint32)
    encoding = {"places": places, "runs": runs, "first_runs": runtime.empty(starts.shape, np.int32)}
    runtime.launch(program, "find_first_runs", runs, **encoding)
    encoding |= {"starts": starts, "values": values, "core": core, "fragments": max(fragments, 1)}
    runtime.launch(program, "count_contacts", runs, **encoding, **table, state=state)
    runtime.launch(program, "list_contacts", slots, **table, state=state, rows=rows)
    is_full, count = runtime.download(state).tolist()
    return None if is_full else runtime.download(dataclasses.replace(rows, shape=(count, 2 + ndim)))
