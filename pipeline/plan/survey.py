"""Sample an image in windows that its shape alone places, so that what they show depends on no crop or chunk."""

import itertools
import logging
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pipeline.algorithms.features import Range, automatic_range
from pipeline.geometry import Box, Vec, vec
from pipeline.sources.image import Image

log = logging.getLogger(__name__)


def survey_windows(shape: Vec, budget: int) -> list[Box]:
    """The whole image if it has no more than `budget` pixels, else an even lattice of windows with about as many."""
    if math.prod(shape) <= budget:
        return [Box.of(shape)]
    window = vec(map(min, shape, (8, 64, 64) if shape[0] > 1 else (1, 128, 128)))
    counts = [1, 1, 1]
    while 2 * math.prod(counts) * math.prod(window) <= budget:
        axis = max(range(3), key=lambda a: shape[a] / (counts[a] * window[a]))
        if 2 * counts[axis] * window[axis] > shape[axis]:
            break
        counts[axis] *= 2
    starts = (
        [(2 * i + 1) * length // (2 * count) - side // 2 for i in range(count)]
        for length, side, count in zip(shape, window, counts, strict=True)
    )
    return [Box.of(window).shift(start) for start in itertools.product(*starts)]


def survey_ranges(image: Image) -> tuple[Range, ...]:
    """Each channel's automatic range, over the pixels that count."""
    channels = image.info.channels
    with ThreadPoolExecutor(8) as pool:
        windows = list(
            pool.map(image.read_uncropped, survey_windows(image.whole.shape, 2**22 if channels <= 16 else 2**20))
        )
    values = np.stack([window.values for window in windows])
    valid = np.stack([np.ones(values.shape[1:4], bool) if window.valid is None else window.valid for window in windows])
    if not valid.any():
        log.warning(
            "no pixel that the survey read is unmasked, so each channel's range is 0 to 100: set features.range"
        )
        return ((0.0, 100.0),) * channels

    samples = [values[..., c][valid] for c in range(channels)]
    constant = [c for c, sample in enumerate(samples) if sample.min() == sample.max()]
    for c in constant:
        log.warning("channel %d is constant, and adds nothing", c)
    pairs = valid[..., 1:] & valid[..., :-1]
    ranges = []
    for c, sample in enumerate(samples):
        differences = np.abs(values[..., 1:, c][pairs].astype(np.float64) - values[..., :-1, c][pairs])
        ranges.append(automatic_range(sample, differences, max(channels - len(constant), 1)))
    return tuple(ranges)
