"""Find a crop with detail in it, by reading a bounded number of candidates."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from pipeline.base.geometry import Box, ceil_div, vec
from pipeline.base.machine import allowed_cores
from pipeline.sources.image import Image

_MOST_PROBES = 256
_PROBED_PIXELS = 2**24  # up to this, candidates are read in full; above it, only their centres


def choose_crop(image: Image, side: int | None = None) -> Box:
    """A box of the uncropped image, within `input.roi`, with `side` pixels along y and x."""
    info = image.info
    side = side or (384 if info.ndim == 2 else 128)
    shape = vec(map(min, (16, side, side), info.shape))
    counts = [ceil_div(2 * length - size, size) for length, size in zip(info.shape, shape, strict=True)]
    while math.prod(counts) > _MOST_PROBES:
        counts[counts.index(max(counts))] = max(counts) * 7 // 8
    spans = zip(info.shape, shape, counts, strict=True)
    starts = [np.linspace(0, length - size, count).astype(int).tolist() for length, size, count in spans]
    boxes = [Box.of(shape).shift(start) for start in itertools.product(*starts)]
    probes = boxes
    if len(boxes) * math.prod(shape) * info.channels > 3 * _PROBED_PIXELS:
        probes = [box.grow(vec(-(size // 3) for size in shape)) for box in boxes]
    with ThreadPoolExecutor(allowed_cores()) as pool:
        scores = list(pool.map(partial(_content, image), probes))
    return boxes[scores.index(max(scores))].shift(info.origin)


def _content(image: Image, box: Box) -> tuple[float, int]:
    """A box's score: the contrast between neighbouring squares of 4 x 4 pixels, then its count of unmasked pixels."""
    pixels = image.read(box)
    valid = np.ones(box.shape, bool) if pixels.valid is None else pixels.valid
    values = np.where(valid[..., None], pixels.values, np.float32(np.nan))
    for _ in range(2):
        values = values[:, :-1:2, :-1:2] + values[:, 1::2, :-1:2] + values[:, :-1:2, 1::2] + values[:, 1::2, 1::2]
    # The square root is summed, so that detail all over counts for more than a few sharp edges.
    return sum(float(np.nansum(np.abs(np.diff(values, axis=axis)) ** 0.5)) for axis in (1, 2)), int(valid.sum())
