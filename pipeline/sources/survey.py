"""The automatic range of each channel, from a survey: a fixed sample of the unmasked pixels."""

import logging
from collections.abc import Sequence
from functools import partial

import numpy as np

from pipeline.algorithms.features import Range, automatic_range
from pipeline.base.geometry import Box, Grid
from pipeline.sources.image import Image
from pipeline.sources.windows import read_each, survey_windows

log = logging.getLogger(__name__)

_ENOUGH = 2**14  # unmasked pixels; with fewer, the survey reads more windows
_CLOSER = (1, 8, 64, 512)  # times the first budget


def survey_ranges(image: Image) -> tuple[Range, ...]:
    """The values that become 0 and 100 in each channel."""
    channels = image.info.channels
    values, differences, saw_all = _survey(image, min(2**22, 2**26 // channels))
    if not len(values):
        if not saw_all:
            log.warning("the survey found no unmasked pixel, so each channel's range is 0 to 100: set features.range")
        return ((0.0, 100.0),) * channels
    samples = [np.ascontiguousarray(sample) for sample in values.T]
    constant = [c for c, sample in enumerate(samples) if sample.min() == sample.max()]
    for c in constant:
        seen = "" if saw_all else " wherever the survey looked"
        log.warning("channel %d is constant%s, and adds nothing", image.channels[c], seen)
    varying = max(channels - len(constant), 1)
    return tuple(automatic_range(sample, differences[:, c], varying) for c, sample in enumerate(samples))


def survey_percentiles(image: Image, percents: Sequence[float]) -> tuple[tuple[float, ...], ...]:
    """For each channel, these percentiles of its values. Empty if the survey finds no unmasked pixel."""
    values, _, _ = _survey(image, min(2**20, 2**24 // image.info.channels))
    if not len(values):
        return ()
    return tuple(tuple(map(float, np.percentile(sample, percents, method="lower"))) for sample in values.T)


def _survey(image: Image, budget: int) -> tuple[np.ndarray, np.ndarray, bool]:
    """Unmasked pixels, the absolute differences of x-neighbours among them, and whether the entire image was read."""
    shape = image.whole.shape
    for factor in _CLOSER:
        saw_all = image.whole.size <= factor * budget
        if saw_all and factor > 1:
            grid = Grid(shape, (1, 1024, 1024) if shape[0] == 1 else (16, 256, 256))
            windows = [grid.box(index) for index in range(len(grid))]
        else:
            windows = survey_windows(shape, factor * budget)
        values, differences = map(np.concatenate, zip(*read_each(partial(_sample, image), windows), strict=True))
        if saw_all or len(values) >= _ENOUGH:
            break
    return values, differences, saw_all


def _sample(image: Image, box: Box) -> tuple[np.ndarray, np.ndarray]:
    pixels = image.read_uncropped(box)
    values, valid, channels = pixels.values, pixels.valid, image.info.channels
    left, right = values[:, :, :-1], values[:, :, 1:]
    if valid is not None:
        pairs = valid[..., :-1] & valid[..., 1:]
        values, left, right = values[valid], left[pairs], right[pairs]
    exact = np.float32 if values.dtype.itemsize <= 2 else np.float64
    return values.reshape(-1, channels), np.abs(right.astype(exact) - left).reshape(-1, channels)
