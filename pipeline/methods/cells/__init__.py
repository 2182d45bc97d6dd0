"""Cells: each instance with the pixels that it grows over. A cell has its instance's label.

1. grow     each chunk: its cells as run lengths, and their sums and edges for the parts of the table
2. measure  each part: the edges whose higher label it holds, as the table of neighbours
3. measure  each part: its columns

The table has the same parts as that of the instances, so a column of one serves the other too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from pipeline.algorithms.adjacency import Adjacency, merge_edges
from pipeline.algorithms.backend import Backend, Outlines
from pipeline.algorithms.growth import MAX_GROWTH, TOO_LARGE_AT, Growth
from pipeline.algorithms.run_lengths import WORD, LabelledChunk, RunLengths
from pipeline.base.errors import UserError
from pipeline.base.geometry import Box, ceil_div, vec
from pipeline.labels import Columns, LabelSet, Measured, measured_key
from pipeline.labels.connect.sums import add_up
from pipeline.labels.foreground import Foreground, foreground_steps
from pipeline.labels.fragments import measured_stains, on_device_or_host
from pipeline.labels.measure import label_columns, received_borders, send_borders
from pipeline.labels.overlaps import count_ground, majority_steps
from pipeline.labels.runs import OpenChunks, label_dtype
from pipeline.methods.cells.sums import CellSums, Faces
from pipeline.results.layers import CELLS, INSTANCES, NEIGHBOURS
from pipeline.results.table import Table, read_part, write_part
from pipeline.results.verify import Tally
from pipeline.sources import info
from pipeline.sources.placement.units import to_pixels
from pipeline.sources.survey.scaling import read_measured, too_large
from pipeline.store.files import StoredFile
from pipeline.tasks import Setup, Step
from pipeline.tasks.runner import StageRunner, TaskContext
from pipeline.tasks.shuffle import Shuffle
from pipeline.tasks.sizing import Cost, slab_bytes

_GROWN = Shuffle("grow")
_BORDERS = Shuffle(f"{CELLS.name}.borders")
_TABLE = f"{CELLS.name}.table"
_SOURCE_LABEL = "source_label"
_FLOAT_BYTES = 24  # for each pixel, while one measured channel is computed


@dataclass(frozen=True)
class _Growing:
    """What the tasks need to know."""

    growth: Growth
    within: Foreground | None
    instances: OpenChunks
    firsts: np.ndarray  # the first label of each part of the table, and one past the last label
    sums: CellSums

    @property
    def dtype(self) -> str:
        return label_dtype(int(self.firsts[-1]) - 1)

    def part_of(self, labels: np.ndarray) -> np.ndarray:
        return self.firsts.searchsorted(labels, "right") - 1


def steps(setup: Setup) -> list[Step]:
    """Give the steps that say what the cells stay within, and the step `cells`."""
    config, image = setup.config.cells, setup.info
    assert config is not None
    sides = image.real_size or (1.0,) * image.ndim
    distance = to_pixels("cells.grow", config.grow, image)
    if (most := distance * sides[-1] / min(sides)) > MAX_GROWTH:
        raise UserError(
            f"cells.grow is {most:g} pixels along the finest axis, past the limit of {MAX_GROWTH}: "
            "lower it, or use a coarser input.level"
        )
    growth = Growth.of(distance, sides)
    before = [] if config.within is None else foreground_steps(setup, "cells.within", config.within)
    needs = INSTANCES.name, f"{INSTANCES.name}.measured", *(step.name for step in before[-1:])
    sources = setup.image.table.sources([each.channel for each in image.measured]) if image.measured else []
    measuring = 2 * len(sources) * setup.image.stored_dtype.itemsize + _FLOAT_BYTES * bool(sources)
    cost = Cost(halo=vec(reach + 1 for reach in growth.reach), halo_key="cells.grow", more_bytes=measuring)
    return [*before, Step(CELLS.name, partial(_grow, setup, growth), needs, makes=CELLS, writes=NEIGHBOURS, cost=cost)]


def column_steps(steps: Sequence[Step]) -> list[Step]:
    """Give the steps by which a cell and its instance get the same class, cluster and grades.

    A class or a cluster comes from a model over either, or else from most of the instance's pixels.
    """
    majorities = list(majority_steps([step for step in steps if CELLS.name not in (step.name, *step.needs)]))
    twins = {INSTANCES.name: CELLS.name, CELLS.name: INSTANCES.name}
    return majorities + [
        Step(f"{step.name}.{twin}", _borrow, (step.name, f"{owner}.measured"), adds_to=twin)
        for owner, twin in twins.items()
        for step in (*steps, *majorities)
        if step.adds_to == owner
    ]


def _borrow(_: StageRunner, columns: Columns, measured: Measured) -> Columns:
    return Columns(partial(_borrowed_columns, columns, measured.table.parts))


def _borrowed_columns(
    columns: Columns, parts: list[StoredFile], context: TaskContext, part: int, _: object
) -> dict[str, Any]:
    return columns.of_part(context, part, read_part(parts[part]))


def _grow(
    setup: Setup,
    growth: Growth,
    runner: StageRunner,
    instances: LabelSet,
    measured: Measured,
    within: Foreground | None = None,
) -> LabelSet:
    image, grids = setup.image, instances.grids
    selected = (info.Measured(c, image.table.name(c), grid) for c, grid in zip(image.channels, grids, strict=True))
    sums = CellSums(
        (*selected, *setup.info.measured),
        Adjacency.of(setup.info.real_size or (1.0,) * setup.info.ndim, setup.info.ndim),
    )
    growing = _Growing(growth, within, instances.open_chunks, measured.table.firsts, sums)
    _GROWN.run_on_chunks(runner, partial(_grow_chunk, growing=growing))
    open_chunks = partial(_read_chunks, dtype=growing.dtype)
    measure = partial(_measure, growing=growing, open_chunks=open_chunks, instances=measured.table)
    return LabelSet(CELLS, instances.count, open_chunks, measure)


def _grow_chunk(context: TaskContext, index: int, growing: _Growing) -> None:
    """A task: the cells of one chunk. They are grown one pixel further, to find their borders."""
    core, whole = context.chunks.box(index), Box.of(context.image.shape)
    extended = core.grow((1, 1, 1)) & whole
    window = extended.grow(growing.growth.reach) & whole
    instances, labels = _numbered_instances(context, window, growing.instances)
    if len(labels) == 1:
        _GROWN.send(context, index, {})
        return
    grow = partial(_on_device, context, growing, instances, len(labels) - 1, core, extended, window)
    outlines, faces, values = on_device_or_host(context, grow)
    for channel in np.flatnonzero(values[..., TOO_LARGE_AT].any(axis=0)):
        raise too_large(context.source.open(), growing.sums.channels[channel])

    runs, sums = outlines.runs, growing.sums.rows(outlines.sums, values)
    edges = growing.sums.edges(outlines, faces, labels, core)
    present = sums[:, growing.sums.whole_at] > 0
    own = labels[1:][present]
    rows = {"sums": (growing.part_of(own), own, sums[present]), "edges": (growing.part_of(edges[:, 1]), edges)}
    _GROWN.send(context, index, rows, {"starts": runs.starts, "values": runs.values, "labels": labels})


def _numbered_instances(
    context: TaskContext, window: Box, open_chunks: OpenChunks
) -> tuple[list[LabelledChunk], np.ndarray]:
    """Read the instances of a window, numbered from 1 in the order of their labels. Also gives each number's label."""

    def cropped(chunk: LabelledChunk) -> LabelledChunk:
        part = chunk.box & window
        if part == chunk.box:
            return chunk
        painted = chunk.labels[chunk.runs.read(part.within(chunk.box))]
        return LabelledChunk.encode([(part, painted)], part, painted.dtype)

    chunks = list(map(cropped, open_chunks(context, window)))
    labels = np.unique(np.concatenate([[0], *(chunk.labels.astype(np.int64) for chunk in chunks)]))
    numbered = [
        replace(chunk, labels=labels.searchsorted(chunk.labels.astype(np.int64)).astype(np.uint32)) for chunk in chunks
    ]
    for chunk in numbered:
        _ = chunk.runs.first_runs  # it is cached, and counting it must not hold a stream
    return numbered, labels


def _on_device(
    context: TaskContext,
    growing: _Growing,
    instances: list[LabelledChunk],
    count: int,
    core: Box,
    extended: Box,
    window: Box,
    backend: Backend,
) -> tuple[Outlines, Faces, np.ndarray]:
    """Grow the cells of the extended box. Outline those of the core, and add up its values in each channel."""
    image, measured, plan = context.source.open(), context.image.measured, growing.sums
    allowed, pixels = growing.within(context, extended) if growing.within else (None, None)
    held = extended if pixels or image.may_mask else core  # a pixel more would be a ring of tiles more
    pixels = pixels or image.read(held, backend)
    if pixels.valid is not None:
        allowed = pixels.valid if allowed is None else allowed & pixels.valid
    box, inner, stains = extended.within(window), core.within(extended), measured_stains(context)
    with backend.stream():
        seeds, values = backend.paint_runs(instances, window), backend.to_device(pixels.values)
        grown = backend.grow(seeds, box, growing.growth, None if allowed is None else backend.to_device(allowed))
        marks = backend.mark_compartments(grown, seeds, box, core.within(window), context.image.ndim)
        marks = backend.crop(marks, held.within(extended))
        selected = backend.sum_compartments(marks, values, plan.layout.measured[: len(image.channels)], count)
        sums = {
            at: backend.sum_compartments(marks, backend.stain(values, stain), (measured[at].grid,), count)
            for at, stain in stains.items()
        }
        outlines = backend.outline(grown, inner, core, count, plan.places)
        faces: Faces = [
            (axis, [None if layer is None else backend.to_host(backend.crop(grown, layer)) for layer in layers])
            for axis, layers in plan.faces(inner, core, extended)
        ]
        seeds = values = grown = None  # only the marks stay on the device
    if others := {at: each for at, each in enumerate(measured) if at not in stains}:
        for at, plane in zip(others, read_measured(image, held, [*others.values()], pixels), strict=True):
            with backend.stream():
                sums[at] = backend.sum_compartments(
                    marks, backend.to_device(plane[..., None]), (others[at].grid,), count
                )
    return outlines, faces, np.concatenate([selected, *(sums[at] for at in sorted(sums))], axis=1)


def _read_chunks(context: TaskContext, block: Box, dtype: str) -> list[LabelledChunk]:
    """Read the chunks that meet a block."""

    def read(index: int) -> LabelledChunk:
        box, piece = context.chunks.box(index), context.scratch.open(_GROWN.key, index)
        if "labels" in piece:
            return LabelledChunk(box, RunLengths(piece["starts"], piece["values"]), piece["labels"].astype(dtype))
        starts = np.ones((*box.shape[:2], ceil_div(box.shape[2], WORD)), np.uint32)
        return LabelledChunk(box, RunLengths(starts, np.zeros(starts.size, np.uint32)), np.zeros(1, dtype))

    return list(map(read, context.chunks.overlapping(block)))


def _measure(runner: StageRunner, growing: _Growing, open_chunks: OpenChunks, instances: Table) -> Measured:
    parts, table = len(growing.firsts) - 1, measured_key(runner, CELLS)
    size = slab_bytes(int(np.diff(growing.firsts).max()), growing.sums.width)
    _BORDERS.run(runner, "measure", partial(_find_neighbours, growing=growing), parts)
    count_ground(runner, CELLS, open_chunks, growing.firsts)
    sources = instances.parts if _SOURCE_LABEL in instances.dtypes else None
    task = partial(_tabulate, growing=growing, table=table, sources=sources)
    written = runner.complete("measure", task, parts, key=_TABLE, task_bytes=size).facts
    return Measured(Table(runner.files, table), Tally.total(facts["tally"] for facts in written))


def _find_neighbours(context: TaskContext, part: int, growing: _Growing) -> None:
    """A task: one part of the table of neighbours, and what its edges add to the borders of their cells."""
    edges = merge_edges(_GROWN.gather(context, "edges", part, len(growing.sums.adjacency.names)))
    low, high, faces = edges[edges[:, 0] != 0, :3].T
    outputs = context.outputs()
    columns = {"low": low.astype(growing.dtype), "high": high.astype(growing.dtype), "faces": faces}
    write_part(outputs, NEIGHBOURS, part, columns)
    send_borders(context, part, edges, _BORDERS, growing.firsts, files=outputs.written)


def _tabulate(context: TaskContext, part: int, growing: _Growing, table: str, sources: list[StoredFile] | None) -> None:
    """A task: one part of the table. `sources` are the parts of the instances' table, if it has source labels."""
    plan, labels = growing.sums, np.arange(*growing.firsts[part : part + 2])
    sums = add_up(labels, _GROWN.receive(context, "sums", part), plan.width, plan.bounds_at)
    whole = sums[plan.whole_at :]
    columns = {"label": labels.astype(growing.dtype)}
    borders = received_borders(context, _BORDERS, part, labels)
    columns |= label_columns(context, CELLS, part, whole, plan.layout, plan.adjacency, borders)
    columns |= plan.compartment_columns(sums)
    if sources:
        columns |= read_part(sources[part], [_SOURCE_LABEL])
    outputs = context.outputs()
    write_part(outputs, table, part, columns)
    context.scratch.write(_TABLE, part, {}, files=outputs.written, tally=Tally.of(labels, whole[0]))
