"""The links of `algorithms.splitting` on a GPU."""

import math

import numpy as np

from pipeline.algorithms.splitting import CAP, DIP, FOREGROUND, HOLE, OPEN, SplitRule
from pipeline.backends.gpu.links import components
from pipeline.backends.gpu.runtime import Buffer, Program, Runtime
from pipeline.base.geometry import Box, Vec, ceil_div

_SEARCHED = 2**25  # pixels in the boxes of all searches that run at once; each takes 9 bytes


def lines_along(shape: tuple[int, ...], axis: int) -> Vec:
    """The shape of an array as (outer, along, inner), for a kernel that works along one axis."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def crop(runtime: Runtime, array: Buffer, box: Box) -> Buffer:
    """Take a box of a (z, y, x, ...) array."""
    if box.shape == array.shape[:3]:
        return array
    target = runtime.empty((*box.shape, *array.shape[3:]), array.dtype)
    size = math.prod(array.shape[3:]) * array.dtype.itemsize
    place = {"shape": array.shape[:3], "start": box.start, "box": box.shape}
    runtime.launch(_program(runtime, 2), "copy_box", box.size, source=array, **place, size=size, target=target)
    return target


def instance_links(runtime: Runtime, rule: SplitRule, foreground: Buffer, core: Box) -> Buffer:
    """Find the links of a core, whose connected components are the instances."""
    if rule.steps is None:
        return _link_patches(runtime, foreground, True, core, rule.axes)
    program, window = _program(runtime, rule.axes), Box.of(foreground.shape)
    kinds = find_holes(runtime, foreground, rule.axes, rule.hole) if any(rule.hole) else foreground
    heights = _heights(runtime, rule, foreground, kinds)

    links, starts = runtime.zeros((*core.shape, rule.axes), np.uint8), core.grow(rule.reach) & window
    shared = {"heights": heights, "shape": window.shape, "start": core.start, "core": core.shape, "links": links}
    # No two peaks share a face.
    shared |= {"peaks": runtime.empty(ceil_div(starts.size, 2), np.int32), "peak_count": runtime.zeros(1, np.int32)}
    weights = {f"weight_{axis}": weight for axis, weight in zip("zyx", rule.weights, strict=True)}
    runtime.launch(program, "link_uphill", starts.size, **shared, box_start=starts.start, box=starts.shape, **weights)

    room = math.prod(2 * reach + 1 for reach in rule.reach)
    searchers = ceil_div(min(_SEARCHED, 4 * starts.size), room)
    runtime.launch(
        program,
        "link_peaks",
        searchers,
        **shared,
        kinds=kinds,
        reach=rule.reach,
        hole=rule.hole,
        searchers=searchers,
        all_states=runtime.zeros((searchers, room), np.uint8),
        all_keys=runtime.empty((searchers, room), np.int64),
    )
    return links


def link_equal(runtime: Runtime, numbers: Buffer, shape: Vec, axes: int) -> tuple[Buffer, Buffer]:
    """Link the neighbours of a core that have the same number."""
    links, kept = runtime.empty((*shape, axes), np.uint8), runtime.empty(shape, bool)
    program = runtime.program("equal.cu", AXES=axes, NUMBER=f"u{8 * numbers.dtype.itemsize}")
    arrays = {"numbers": numbers, "links": links, "kept": kept}
    runtime.launch(program, "link_equal", math.prod(shape), **arrays, window=numbers.shape, core=shape)
    return links, kept


def find_holes(runtime: Runtime, foreground: Buffer, axes: int, hole: Vec, edge_opens: bool = False) -> Buffer:
    """Give each pixel its kind: FOREGROUND, HOLE where a patch of background fits the box `hole`, or else OPEN."""
    program, window = _program(runtime, axes), Box.of(foreground.shape)
    count = window.size
    is_open, kinds = runtime.zeros(count, np.uint8), runtime.empty(window.shape, np.uint8)
    up, left = runtime.zeros(count, np.int32), runtime.zeros(count, np.int32)
    parent = components(runtime, up, _link_patches(runtime, foreground, False, window, axes), window)  # none masked
    patches = {"foreground": foreground, "parent": parent}
    extents = {"shape": window.shape, "hole": hole, "up": up, "left": left}
    runtime.launch(program, "measure_patches", count, **patches, **extents)
    runtime.launch(program, "mark_open_patches", count, **patches, **extents, edge_opens=edge_opens, is_open=is_open)
    runtime.launch(program, "write_kinds", count, **patches, is_open=is_open, count=count, kinds=kinds)
    return kinds


def _program(runtime: Runtime, axes: int) -> Program:
    return runtime.program("splitting.cu", AXES=axes, CAP=CAP, DIP=DIP, FOREGROUND=FOREGROUND, HOLE=HOLE, OPEN=OPEN)


def _link_patches(runtime: Runtime, foreground: Buffer, wanted: bool, core: Box, axes: int) -> Buffer:
    links = runtime.empty((*core.shape, axes), np.uint8)
    arguments = {"foreground": foreground, "shape": foreground.shape, "start": core.start, "core": core.shape}
    runtime.launch(_program(runtime, axes), "link_patches", core.size, **arguments, wanted=wanted, links=links)
    return links


def _heights(runtime: Runtime, rule: SplitRule, foreground: Buffer, kinds: Buffer) -> Buffer:
    """The smoothed distance to the open background plus 1, and 0 outside the foreground."""
    assert rule.steps is not None
    program, shape, count = _program(runtime, rule.axes), kinds.shape, math.prod(kinds.shape)
    source, target = runtime.empty(shape, np.int32), runtime.empty(shape, np.int32)
    runtime.launch(program, "start_distances", count, kinds=kinds, count=count, squares=source)
    axes = range(3 - rule.axes, 3)
    passes = [("distance_along", axis, {"step": rule.steps[axis], "last": axis == 2}) for axis in axes]
    passes += [("smooth_along", axis, {"radius": rule.smoothing[axis]}) for axis in axes]
    for kernel, axis, settings in passes:
        runtime.launch(program, kernel, count, source=source, lines=lines_along(shape, axis), **settings, target=target)
        source, target = target, source
    heights = runtime.empty(shape, np.uint16)
    runtime.launch(
        program, "write_heights", count, distances=source, foreground=foreground, count=count, heights=heights
    )
    return heights
