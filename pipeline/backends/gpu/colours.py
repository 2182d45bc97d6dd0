"""The colour histogram on a GPU."""

import math

import numpy as np

from pipeline.algorithms.features import Pixels
from pipeline.backends.gpu.arguments import Buffer
from pipeline.backends.gpu.runtime import Runtime
from pipeline.base.geometry import ceil_div

_STRETCH = 16  # pixels for each thread


def count_colours(runtime: Runtime, pixels: Pixels, histogram: Buffer) -> None:
    """Add the pixels that are not masked to a histogram by code."""
    *shape, channels = pixels.values.shape
    count, size = math.prod(shape), channels * pixels.values.itemsize
    runtime.launch(
        runtime.program("colours.cu", BYTES=size, STRETCH=_STRETCH, WIDE=int(histogram.dtype == np.int64)),
        "count_colours",
        ceil_div(count, _STRETCH),
        pixels=runtime.upload(pixels.values),
        valid=runtime.empty(0, bool) if pixels.valid is None else runtime.upload(pixels.valid),
        any_masked=pixels.valid is not None,
        count=count,
        histogram=histogram,
    )
