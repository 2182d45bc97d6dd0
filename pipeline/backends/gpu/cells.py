"""The growth of cells and the marks of their compartments, on a GPU."""

from typing import Any

import numpy as np

from pipeline.algorithms import growth as rules
from pipeline.algorithms.growth import FAR, NUMBER_BITS, Growth
from pipeline.backends.gpu.runtime import Buffer, Program, Runtime
from pipeline.base.geometry import Box, vec

MARKS: dict[str, Any] = {name: getattr(rules, name) for name in ("MARK_BITS", "NUCLEUS", "MEMBRANE")}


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


def _growth_program(runtime: Runtime) -> Program:
    return runtime.program("growth.cu", NUMBER_BITS=NUMBER_BITS, FAR_KEY=f"((i64){FAR << NUMBER_BITS})", **MARKS)
