"""The growth of cells and the sums of their compartments on a GPU, and the sums of zones."""

import math
from typing import Any

import numpy as np

from pipeline.algorithms import growth as rules
from pipeline.algorithms.growth import CELL_WIDTH, FAR, NUMBER_BITS, Growth
from pipeline.algorithms.sums import LIMB_BITS
from pipeline.backends.gpu.runtime import Buffer, Program, Runtime, c_type
from pipeline.base.geometry import Box, ceil_div, vec

_STRETCH = 32  # pixels that one thread adds up
_ZONE_STRETCH = 128
_ZONE_SUMS = 2**12  # rows times channels, over all copies of a zone's sums
_MARKS: dict[str, Any] = {name: getattr(rules, name) for name in ("MARK_BITS", "NUCLEUS", "MEMBRANE")}
_COLUMNS = {name: getattr(rules, name) for name in ("NUCLEUS_AT", "MEMBRANE_AT", "TOO_LARGE_AT", "CELL_WIDTH")}


def grow(runtime: Runtime, instances: Buffer, box: Box, growth: Growth, allowed: Buffer | None) -> Buffer:
    """Give each pixel of a box the number of its cell. Each pass keeps only what the later ones read."""
    program, reach = _growth_program(runtime), growth.reach
    held = box.grow((reach[0], reach[1], 0)) & Box.of(instances.shape)
    keys = runtime.empty(held.shape, np.int64)
    source = {"instances": instances, "window": instances.shape, "start": held.start, "shape": held.shape}
    runtime.launch(program, "keys_along_x", held.size, **source, weight=growth.weights[2], reach=reach[2], keys=keys)

    def along(axis: int, wanted: Box) -> dict[str, Any]:
        rule = {"axis": vec(a == axis for a in range(3)), "weight": growth.weights[axis], "reach": reach[axis]}
        return {"keys": keys, "held": held.shape, "start": wanted.within(held).start, "shape": wanted.shape, **rule}

    if reach[0]:
        rows = box.grow((0, reach[1], 0)) & held
        lower = runtime.empty(rows.shape, np.int64)
        runtime.launch(program, "keys_along", rows.size, **along(0, rows), lower=lower)
        keys, held = lower, rows
    cells = runtime.empty(box.shape, np.uint32)
    free = {"allowed": allowed or keys, "is_bounded": allowed is not None}
    runtime.launch(program, "cells_along", box.size, **along(1, box), limit=growth.limit, **free, cells=cells)
    return cells


def mark_compartments(runtime: Runtime, cells: Buffer, instances: Buffer, box: Box, core: Box, ndim: int) -> Buffer:
    """Mark the pixels of the cells within a core."""
    marks = runtime.empty(box.shape, np.uint32)
    boxes = {"shape": box.shape, "window": instances.shape, "start": box.start, "inner": core.within(box).start}
    arrays = {"cells": cells, "instances": instances, "marks": marks}
    runtime.launch(
        _growth_program(runtime), "mark_compartments", box.size, **boxes, core=core.shape, ndim=ndim, **arrays
    )
    return marks


def sum_compartments(
    runtime: Runtime, marks: Buffer, values: Buffer, grids: tuple[float, ...], count: int
) -> np.ndarray:
    """Add up the values of the marked pixels. All but integers on a grid of 1 need fp64."""
    defines, per_grid = _rounding(runtime, values, grids)
    program = runtime.program("compartments.cu", STRETCH=_STRETCH, **_MARKS | _COLUMNS | defines)
    pixels = math.prod(marks.shape)
    items = ceil_div(pixels, _STRETCH) * len(grids)
    sums = runtime.zeros((count, len(grids), CELL_WIDTH), np.int64)
    arrays = {"marks": marks, "values": values, "per_grid": per_grid, "sums": sums}
    runtime.launch(program, "sum_compartments", items, pixels=pixels, channels=len(grids), items=items, **arrays)
    return runtime.download(sums)


def sum_rows(
    runtime: Runtime,
    labels: Buffer,
    rows: np.ndarray,
    values: Buffer,
    grids: tuple[float, ...],
    place: Box,
    inside: Buffer,
) -> np.ndarray:
    """Add up the values of a zone by row."""
    defines, per_grid = _rounding(runtime, values, grids)
    program = runtime.program("zones.cu", LABEL=c_type(labels.dtype), STRETCH=_ZONE_STRETCH, **defines)
    (depth, rows_of_pixels, width), height = place.shape, int(rows.max())
    items = depth * ceil_div(rows_of_pixels, _ZONE_STRETCH) * width * len(grids)
    copies = ceil_div(min(items // 64 + 1, _ZONE_SUMS), height * len(grids))
    sums = runtime.zeros((copies, height, len(grids), 4), np.int64)
    arrays = {"labels": labels, "rows": runtime.upload(rows), "values": values, "inside": inside, "per_grid": per_grid}
    boxes = {"block": labels.shape, "start": place.start, "place": place.shape}
    counts = {"channels": len(grids), "height": height, "copies": copies, "items": items}
    runtime.launch(program, "sum_rows", items, **arrays, **boxes, **counts, sums=sums)
    return runtime.download(sums).sum(axis=0)


def _rounding(runtime: Runtime, values: Buffer, grids: tuple[float, ...]) -> tuple[dict[str, Any], Buffer]:
    """Give the constants and the factors with which a kernel rounds values to their grids."""
    is_rounded = values.dtype.kind == "f" or values.dtype.itemsize > 4 or set(grids) != {1}
    defines = {"PIXEL": c_type(values.dtype), "ROUNDED": int(is_rounded), "LIMB_BITS": LIMB_BITS}
    return defines, runtime.upload((1 / np.array(grids)).astype(np.float64 if is_rounded else np.int32))


def _growth_program(runtime: Runtime) -> Program:
    return runtime.program("growth.cu", NUMBER_BITS=NUMBER_BITS, FAR_KEY=f"((i64){FAR << NUMBER_BITS})", **_MARKS)
