"""The labelling of a core on the CPU: its fragments, their run-length encoding and their sums."""

import numpy as np

from pipeline.algorithms.backend import ChunkBoxes, Features, Fragments, Outlines
from pipeline.algorithms.measuring import add_places
from pipeline.algorithms.run_lengths import RunLengths
from pipeline.algorithms.sums import LIMB_BITS, SumLayout
from pipeline.backends.cpu.links import components
from pipeline.base.geometry import Box, Vec
from pipeline.base.jit import jit

_LIMB = 2**LIMB_BITS - 1


def label_core(
    features: Features, filtered: np.ndarray, links: np.ndarray, boxes: ChunkBoxes, layout: SumLayout
) -> Fragments:
    """Label the core's fragments, and add up their pixels."""
    core, inner, in_window = boxes.core, boxes.inner, boxes.core.within(boxes.window).slices
    labels, count = components(filtered[0], links, inner)
    runs = RunLengths.encode(labels.view(np.uint32))

    sums = np.zeros((count, layout.width), np.int64)
    firsts = np.ravel_multi_index(tuple(add_places(runs, core, layout, sums)), boxes.image)
    for c, grid in enumerate(layout.grids):
        _add_channel(
            labels,
            features.pixels[..., c][in_window],
            1 / grid,
            sums[:, layout.values_at + c * layout.value_limbs :][:, : layout.value_limbs],
            sums[:, layout.squares_at + c * layout.square_limbs :][:, : layout.square_limbs],
        )
        if layout.has_features:
            _add_values(labels, filtered[c][inner.slices], sums[:, layout.features_at + c])
        if layout.has_features and layout.for_objects:
            _add_values(labels, features.values[c][in_window], sums[:, layout.unfiltered_at + c])

    flat_axes = 3 - links.shape[3]
    last_layers = [links[inner.section(axis, inner.stop[axis] - 1).slices] for axis in range(3)]
    crossings = (
        layer[..., axis - flat_axes] != 0 if axis >= flat_axes else np.broadcast_to(False, layer.shape[:3])
        for axis, layer in enumerate(last_layers)
    )
    return Fragments(runs, firsts, sums, tuple(crossings))


def outline(numbers: np.ndarray, inner: Box, core: Box, count: int, layout: SumLayout) -> Outlines:
    """Encode a box of numbers, and find the places of its things."""
    runs, sums = RunLengths.encode(numbers, inner), np.zeros((count, layout.width), np.int64)
    add_places(runs, core, layout, sums)
    return Outlines(runs, sums, None)


def link_equal(numbers: np.ndarray, shape: Vec, axes: int) -> tuple[np.ndarray, np.ndarray]:
    """Link the neighbours of a core that have the same number."""
    links = np.empty((*shape, axes), np.uint8)
    _link_equal(numbers, links)
    return links, numbers[Box.of(shape).slices] != 0


@jit
def _link_equal(numbers: np.ndarray, links: np.ndarray) -> None:
    depth, height, width, axes = links.shape
    for axis in range(3 - axes, 3):
        for z in range(depth):
            for y in range(height):
                out = links[z, y, :, axis - 3 + axes]
                out[-1] = 0
                if z + (axis == 0) == numbers.shape[0] or y + (axis == 1) == numbers.shape[1]:
                    out[:] = 0
                    continue
                here, beyond = numbers[z, y], numbers[z + (axis == 0), y + (axis == 1), int(axis == 2) :]
                for x in range(min(width, len(beyond))):
                    out[x] = (here[x] == beyond[x]) & (here[x] != 0)


@jit
def _add_values(labels: np.ndarray, values: np.ndarray, sums: np.ndarray) -> None:
    for z in range(labels.shape[0]):
        for y in range(labels.shape[1]):
            for x in range(labels.shape[2]):
                if labels[z, y, x]:
                    sums[np.uint64(labels[z, y, x] - 1)] += values[z, y, x]


@jit
def _add_channel(
    labels: np.ndarray,
    pixels: np.ndarray,
    per_grid: float,
    value_sums: np.ndarray,
    square_sums: np.ndarray,
) -> None:
    """Add one channel's values and squared values to each fragment's sums."""
    for z in range(labels.shape[0]):
        for y in range(labels.shape[1]):
            for x in range(labels.shape[2]):
                if labels[z, y, x] == 0:
                    continue
                fragment = np.uint64(labels[z, y, x] - 1)
                if value_sums.shape[1] == 1:
                    value = np.int64(pixels[z, y, x])
                    value_sums[fragment, 0] += value
                    if square_sums.shape[1] == 1:
                        square_sums[fragment, 0] += value * value
                    else:
                        square_sums[fragment, 0] += value * value & _LIMB
                        square_sums[fragment, 1] += value * value >> LIMB_BITS
                else:
                    value = np.int64(np.floor(np.float64(pixels[z, y, x]) * per_grid + 0.5))
                    high, low = value >> LIMB_BITS, value & _LIMB
                    value_sums[fragment, 0] += low
                    value_sums[fragment, 1] += high
                    middle = (low * low >> LIMB_BITS) + 2 * high * low
                    top = (middle >> LIMB_BITS) + high * high
                    square_sums[fragment, 0] += low * low & _LIMB
                    square_sums[fragment, 1] += middle & _LIMB
                    square_sums[fragment, 2] += top & _LIMB
                    square_sums[fragment, 3] += top >> LIMB_BITS
