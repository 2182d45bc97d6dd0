"""The fragments of one chunk and their sums: from links or from a foreground, on the run's device."""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple, TypeVar

import numpy as np

from pipeline.algorithms.backend import Backend, ChunkBoxes, DeviceArray, Features, Fragments
from pipeline.algorithms.features import FeatureMap, Pixels, Stain
from pipeline.algorithms.growth import MARK_BITS, TOO_LARGE_AT
from pipeline.algorithms.measuring import add_values
from pipeline.algorithms.run_lengths import LabelledChunk
from pipeline.algorithms.splitting import SplitRule
from pipeline.algorithms.sums import MEASURED_WIDTH, SumLayout
from pipeline.backends import get_backend
from pipeline.base.device import DeviceMemoryError
from pipeline.base.geometry import Box, Grid
from pipeline.labels.measure import MeasureSpec
from pipeline.sources.survey.scaling import read_measured, too_large
from pipeline.tasks.runner import TaskContext

Value = TypeVar("Value")
Prepare = Callable[[Backend], tuple[DeviceArray, DeviceArray]]


class Linked(NamedTuple):
    """The pixels of a chunk, each with a number. Neighbours with the same number, other than 0, are linked."""

    values: np.ndarray
    numbers: np.ndarray  # (z, y, x) of integers; past the chunk's end, they link it to the next
    axes: int  # the last so many have links


def on_device_or_host(context: TaskContext, work: Callable[[Backend], Value]) -> Value:
    """Do some work on the run's device. The host takes over, with the same result, if that lacks the memory or fp64."""
    if (backend := get_backend(context.device)).device.doubles:
        with suppress(DeviceMemoryError):
            return work(backend)
    return work(get_backend("cpu"))


def measured_stains(context: TaskContext) -> dict[int, Stain]:
    """Find the measured channels that a device can compute from the selected ones, by their place among those."""
    image = context.source.open()
    return {at: stain for at, each in enumerate(context.image.measured) if (stain := image.stain(each.channel))}


def add_measured(
    context: TaskContext,
    fragments: Fragments,
    core: Box,
    layout: SumLayout,
    selected: Pixels | None = None,
    done: Collection[int] = (),
) -> None:
    """Fill in the sums of `measure.channels`. It reads the core in boxes, so that their floats take little memory.

    `selected` are the core's pixels, if they have been read. `done` are the places of channels that have their sums.
    """
    measured = {at: each for at, each in enumerate(context.image.measured) if at not in done}
    if not (measured and len(fragments.firsts)):
        return
    image = context.source.open()
    boxes = Grid(core.shape, (1, 1024, 1024) if core.shape[0] == 1 else (16, 256, 256))
    for box in map(boxes.box, range(len(boxes))):
        if (labels := fragments.runs.read(box)).any():
            planes = read_measured(image, box.shift(core.start), [*measured.values()], selected and selected.crop(box))
            for (at, each), values in zip(measured.items(), planes, strict=True):
                if not add_values(labels, values, each.grid, fragments.sums, layout.measured_at + at * MEASURED_WIDTH):
                    raise too_large(image, each)


def fragments_of(
    context: TaskContext, core: Box, linked: Linked | None, features: FeatureMap, layout: SumLayout
) -> Fragments:
    """Label the linked pixels of a chunk, and add them up."""
    if not linked:
        return Fragments.masked(core.shape, layout)

    def label(backend: Backend) -> Fragments:
        with backend.stream():
            links, kept = backend.link_equal(backend.to_device(linked.numbers), core.shape, linked.axes)
            values = backend.features(Pixels(backend.to_device(linked.values), kept), features)
            return _label_core(context, core, backend, values, links, layout)

    fragments = on_device_or_host(context, label)
    add_measured(context, fragments, core, layout, Pixels(linked.values), measured_stains(context))
    return fragments


def split_fragments(
    context: TaskContext, core: Box, selected: Pixels, prepare: Prepare, rule: SplitRule, spec: MeasureSpec
) -> Fragments | None:
    """Split a chunk's foreground, label it and add it up. None if it has no foreground.

    `selected` are the core's pixels. `prepare` puts on a device the foreground within the rule's halo, and their
    values.
    """
    inner = core.within(core.grow(rule.halo) & Box.of(context.image.shape))

    def split(backend: Backend) -> Fragments | None:
        with backend.stream():
            foreground, values = prepare(backend)
            own = backend.crop(foreground, inner)
            if not backend.to_host(own).any():
                return None
            links = backend.split(rule, foreground, inner)
            features = backend.features(Pixels(values, own), spec.features)
            return _label_core(context, core, backend, features, links, spec.layout)

    if fragments := on_device_or_host(context, split):
        add_measured(context, fragments, core, spec.layout, selected, measured_stains(context))
    return fragments


def _label_core(
    context: TaskContext, core: Box, backend: Backend, features: Features, links: DeviceArray, layout: SumLayout
) -> Fragments:
    """Label a core within a stream, and add up its selected channels and its `measured_stains`."""
    boxes = ChunkBoxes(context.image.shape, core, core, core)
    fragments = backend.label(features, features.values, links, boxes, layout)
    if stains := measured_stains(context):
        count = len(fragments.firsts)
        as_marks = np.arange(count + 1, dtype=np.uint32) << MARK_BITS
        marks = backend.paint_runs([LabelledChunk(core, fragments.runs, as_marks)], core)
        for at, stain in stains.items():
            channel, amounts = context.image.measured[at], backend.stain(features.pixels, stain)
            sums = backend.sum_compartments(marks, amounts, (channel.grid,), count)[:, 0]
            if sums[:, TOO_LARGE_AT].any():
                raise too_large(context.source.open(), channel)
            fragments.sums[:, layout.measured_at + at * MEASURED_WIDTH :][:, :MEASURED_WIDTH] = sums[:, :MEASURED_WIDTH]
    return fragments
