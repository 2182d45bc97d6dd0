"""The mean-shift filter on a GPU."""

import numpy as np

from pipeline.algorithms.backend import Features
from pipeline.algorithms.meanshift import CONVERGED, MAX_ITERATIONS, RANGE_STEPS, SUBPIXEL_BITS, MeanShift
from pipeline.backends.gpu.arguments import Buffer
from pipeline.backends.gpu.runtime import Runtime
from pipeline.backends.gpu.tiling import HALVES_SPAN, NARROW_SPAN, choose_tiling
from pipeline.base.geometry import Box, Grid

_CONSTANTS = {
    "RANGE_STEPS": RANGE_STEPS,
    "SUBPIXEL_BITS": SUBPIXEL_BITS,
    "MAX_ITERATIONS": MAX_ITERATIONS,
    "CONVERGED": CONVERGED,
}


def filter_features(runtime: Runtime, features: Features, box: Box, meanshift: MeanShift) -> Buffer:
    """Filter a box of the window, with the tiled kernel where its limits allow, else with the general one."""
    channels, *window = features.values.shape
    weights, bound = meanshift.ellipsoid
    defines = {"CHANNELS": channels, "AXES": meanshift.axes, "BOUND": bound, **_CONSTANTS}
    for axis, radius, weight in zip("ZYX", meanshift.radii, weights, strict=True):
        defines |= {f"RADIUS_{axis}": radius, f"WEIGHT_{axis}": weight}
    filtered = runtime.empty((channels, *box.shape), np.int32)
    boxes = {"window": tuple(window), "start": box.start, "shape": box.shape}
    limits, tiling = runtime.capabilities, None
    if (span := features.highest - features.lowest) <= NARROW_SPAN:
        halves = limits.halves and span <= HALVES_SPAN
        tiling = choose_tiling(meanshift, channels, limits.shared_bytes, limits.group_threads, halves)
    spills = tiling is not None and tiling.spills
    spilled = runtime.zeros(1 + box.size, np.int32) if spills else runtime.empty(0, np.int32)
    common = {"features": features.values, "filtered": filtered, "spilled": spilled, **boxes}
    defines["SPILLS"] = int(spills)
    if tiling is not None:
        sizes = {"threads": tiling.threads, "shared_bytes": tiling.shared_bytes}
        if tiling.cell_pixels == 2:
            cells, bias = ["halves.cuh", "window_halves.cuh"], features.lowest + span // 2
        else:
            cells, bias = ["window_integers.cuh"], features.lowest - RANGE_STEPS
        files = "centre.cuh", "tile.cuh", *cells, "filter_tiled.cu"
        program = runtime.program(*files, **sizes, **defines, **tiling.defines)
        half_lengths = runtime.upload(meanshift.half_lengths(3 - meanshift.axes))
        items = len(Grid(box.shape, tiling.tile)) * tiling.threads
        runtime.launch(program, "filter_tiled", items, **common, half_lengths=half_lengths, bias=bias)
    if tiling is None or spills:
        program = runtime.program("centre.cuh", "filter_general.cu", threads=128, **defines)
        half_lengths = runtime.upload(meanshift.half_lengths(2))
        runtime.launch(program, "filter_general", box.size, **common, half_lengths=half_lengths)
    return filtered
