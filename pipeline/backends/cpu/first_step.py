"""The sums of each path's first step, as LLVM vector code.

A first centre lies on its pixel, so all windows have one shape. Each lane takes a pixel, and none idles in a corner.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pipeline.algorithms.meanshift import RANGE_STEPS, SUBPIXELS, MeanShift
from pipeline.backends.cpu.step import FEATURES, LANES, X, Y, Z, sum_rows
from pipeline.backends.cpu.vectors import LONG, Lanes, item, repeat
from pipeline.base.geometry import Vec

_AT, _LENGTH = 3, 4  # a line's columns, after its last pixel's offset from the centre


def lines_of(meanshift: MeanShift, shape: Vec) -> np.ndarray:
    """The window of a pixel as lines along x, in an image of one shape."""
    halves = meanshift.half_lengths(X)[::SUBPIXELS, ::SUBPIXELS].astype(np.int64) // SUBPIXELS
    z, y = np.mgrid[1 - halves.shape[Z] : halves.shape[Z], 1 - halves.shape[Y] : halves.shape[Y]]
    x = halves[abs(z), abs(y)]
    return np.stack([z, y, x, (z * shape[Y] + y) * shape[X] - x, 2 * x + 1], axis=-1)[x >= 0]


@intrinsic
def sum_first_windows(context: Any, image: Any, at: Any, lines: Any, sums: Any, channels: Any) -> Any:
    """As `sum_window`, for the LANES pixels from the flat index `at` on. `sums` is (column, pixel) of int32.

    Its positions are in whole pixels.
    """

    def generate(context: Any, builder: ir.IRBuilder, _: Any, arguments: Any) -> None:
        kinds = (image, arguments[0]), (lines, arguments[2]), (sums, arguments[3])
        pixels, table, out = (context.make_array(kind)(context, builder, value) for kind, value in kinds)
        lanes, wide = Lanes(builder, image.dtype.bitwidth, LANES), Lanes(builder, 32, LANES)
        volume, first = builder.sdiv(pixels.nitems, LONG(len(channels))), builder.gep(pixels.data, [arguments[1]])
        own = [builder.gep(first, [builder.mul(volume, LONG(c))]) for c in range(len(channels))]
        features = list(map(lanes.load, own))
        totals = [cgutils.alloca_once_value(builder, wide.all(0)) for _ in range(FEATURES + len(channels))]
        with repeat(builder, builder.extract_value(table.shape, 0)) as number:
            line = builder.gep(table.data, [builder.mul(number, LONG(_LENGTH + 1))])
            planes = [builder.gep(each, [item(builder, line, _AT)]) for each in own]
            along, counts, *differences = sum_rows(
                lanes, planes, LONG(1), item(builder, line, _LENGTH), lambda _: lanes.all(RANGE_STEPS), features
            )
            z, y, x = (builder.mul(counts, lanes.splat(item(builder, line, axis))) for axis in (Z, Y, X))
            for total, term in zip(totals, (z, y, builder.add(x, along), counts, *differences), strict=True):
                builder.store(builder.add(builder.load(total), builder.sext(term, wide.vector)), total)
        for column, total in enumerate(totals):
            wide.store(builder.load(total), builder.gep(out.data, [LONG(column * LANES)]))

    return types.void(image, types.int64, lines, sums, channels), generate
