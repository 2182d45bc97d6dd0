"""The integer sums of a zone: a row for all its unmasked pixels, and then one for each class, cluster and set."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from pipeline.algorithms.backend import Backend, DeviceArray
from pipeline.algorithms.sums import LIMB_BITS, mean_of_limbs
from pipeline.base.geometry import Box, Grid, Vec
from pipeline.labels.fragments import measured_stains
from pipeline.labels.overlaps import BLOCKS
from pipeline.sources.info import ImageInfo, Measured
from pipeline.sources.placement.geodesy import ground_of
from pipeline.sources.shapes.placed import Shapes
from pipeline.sources.survey.scaling import read_measured, too_large
from pipeline.tasks.runner import TaskContext

PIXELS, GROUND, COUNT, GRADES, CHANNELS_AT = range(5)  # the columns
CHANNEL_WIDTH = 3  # from there on, each channel has its count of values, and two limbs of their sum

_GPU_BLOCKS = {2: (1, 4096, 4096), 3: (64, 512, 512)}  # by the image's axes
_MOST_VALUES = {False: 2**24, True: 2**26}  # in a block, over all channels, by whether a GPU adds it up


class Plane(NamedTuple):
    """A layer whose pixels count in some rows of the sums."""

    read: Callable[[Box], Callable[[Backend], DeviceArray]]  # reads a box, and gives what puts its labels on a device
    rows: np.ndarray  # of uint32: each label's row from 1, or 0 for none


def means(sums: np.ndarray, at: int, grid: float) -> np.ndarray:
    """The means of the channel with the number `at`, from sums of (column, row). NaN where it has no value."""
    count, low, high = sums[CHANNELS_AT + CHANNEL_WIDTH * at :][:CHANNEL_WIDTH]
    return mean_of_limbs(count, low, high, grid)


def add_pixels(
    context: TaskContext,
    shapes: Shapes,
    places: dict[int, Box],
    box: Box,
    planes: Sequence[Plane],
    channels: Sequence[Measured],
    height: int,
    backend: Backend,
) -> dict[int, np.ndarray]:
    """Add up the pixels of some zones at their places within a box. Each zone's sums have `height` rows."""
    image, ground = context.source.open(), ground_of(context.image)
    stains, selected = measured_stains(context), len(image.channels)
    others = {at: each for at, each in enumerate(context.image.measured) if at not in stains}
    pixels = image.read(box, backend)
    with backend.stream():
        values = backend.to_device(pixels.values)
    sums = {zone: np.zeros((height, CHANNELS_AT + CHANNEL_WIDTH * len(channels)), np.int64) for zone in places}

    def add_block(block: Box, meeting: dict[int, Box]) -> None:
        held, painters = pixels.crop(block.within(box)), [plane.read(block) for plane in planes]
        computed = list(read_measured(image, block, [*others.values()], held)) if others else []
        steps = ground.steps(block) if ground else None
        with backend.stream():
            layers = [(paint(backend), plane.rows) for paint, plane in zip(painters, planes, strict=True)]
            groups = {0: backend.crop(values, block.within(box))}
            groups |= {selected + at: backend.stain(groups[0], stain) for at, stain in stains.items()}
            groups |= {
                selected + at: backend.to_device(each[..., None]) for at, each in zip(others, computed, strict=True)
            }
            areas = None if steps is None else backend.to_device(steps[..., None])
            for zone, place in meeting.items():
                own, within, inside = sums[zone], place.within(block), shapes.cover(place, zone)
                if held.valid is not None:
                    inside &= held.valid[within.slices]
                if not (count := np.count_nonzero(inside)):
                    continue
                own[0, PIXELS] += count
                own[0, GROUND] += 0 if steps is None else steps[within.slices][inside].sum()
                add = partial(backend.sum_rows, place=within, inside=backend.to_device(inside))
                for labels, rows in layers:
                    for at, group in groups.items():
                        grids = tuple(channel.grid for channel in channels[at:][: group.shape[3]])
                        found = add(labels, rows, group, grids)
                        for wrong in np.flatnonzero(found[..., CHANNEL_WIDTH].any(axis=0)).tolist():
                            raise too_large(image, channels[at + wrong])
                        found = found[..., :CHANNEL_WIDTH].reshape(len(found), -1)
                        own[: len(found), CHANNELS_AT + CHANNEL_WIDTH * at :][:, : found.shape[1]] += found
                    if areas is not None:
                        _, low, high, _ = add(labels, rows, areas, (1.0,))[:, 0].T
                        own[: len(low), GROUND] += low + (high << LIMB_BITS)

    blocks = Grid(box.shape, _block(context.image, backend.device.memory is not None))
    for block in (blocks.box(index).shift(box.start) for index in range(len(blocks))):
        if meeting := {zone: part for zone, place in places.items() if (part := place & block).size}:
            add_block(block, meeting)
    for own in sums.values():
        own[1:, PIXELS] = own[1:, CHANNELS_AT]  # the first channel has a value in every unmasked pixel
    return sums


def _block(image: ImageInfo, on_gpu: bool) -> Vec:
    """The shape of the boxes in which a chunk is added up."""
    block = (_GPU_BLOCKS if on_gpu else BLOCKS)[image.ndim]
    while math.prod(block) * (image.channels + len(image.measured)) > _MOST_VALUES[on_gpu]:
        block = (block[0], block[1] // 2, block[2] // 2)
    return block
