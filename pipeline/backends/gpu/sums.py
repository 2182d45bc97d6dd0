"""Exact sums of pixel values on a GPU: by compartment of each cell, and by row of a zone."""

import math
from typing import Any

import numpy as np

from pipeline.algorithms import growth as rules
from pipeline.algorithms.growth import CELL_WIDTH
from pipeline.algorithms.sums import LIMB_BITS
from pipeline.backends.gpu.cells import MARKS
from pipeline.backends.gpu.runtime import Buffer, Runtime, c_type
from pipeline.base.geometry import Box, ceil_div

_STRETCH = 32  # pixels that one thread adds up
_ZONE_STRETCH = 128
_ZONE_SUMS = 2**12  # rows times channels, over all copies of a zone's sums
_COLUMNS = {name: getattr(rules, name) for name in ("NUCLEUS_AT", "MEMBRANE_AT", "TOO_LARGE_AT", "CELL_WIDTH")}


def sum_compartments(
    runtime: Runtime, marks: Buffer, values: Buffer, grids: tuple[float, ...], count: int
) -> np.ndarray:
    """Add up the values of the marked pixels. All but integers on a grid of 1 need fp64."""
    defines, per_grid = _rounding(runtime, values, grids)
    program = runtime.program("rounding.cuh", "compartments.cu", STRETCH=_STRETCH, **MARKS | _COLUMNS | defines)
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
    program = runtime.program("rounding.cuh", "zones.cu", LABEL=c_type(labels.dtype), STRETCH=_ZONE_STRETCH, **defines)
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
