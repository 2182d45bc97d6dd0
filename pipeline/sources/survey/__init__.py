"""Surveys: what a fixed sample of the unmasked pixels says of an image, such as each channel's automatic range.

The windows that a survey reads depend only on the image's shape, and so on no crop or chunk.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from pipeline.algorithms.features import Pixels, Range, automatic_range
from pipeline.base.geometry import Box, Grid, Vec, vec
from pipeline.base.idle_threads import map_ahead
from pipeline.base.redaction import logger_for
from pipeline.sources.channels.correction import BrightField, Colours
from pipeline.sources.image import Image

log = logger_for(__name__)

_ENOUGH = 2**14  # unmasked pixels; with fewer, the survey reads more windows
_CLOSER = (1, 8, 64, 512)  # times the first budget
_KEPT = 2**18  # about as many pixels of a survey are used, where its windows matter more than their number


def survey_windows(shape: Vec, budget: int, window: Vec | None = None) -> list[Box]:
    """The whole image if it has no more than `budget` pixels, else an even lattice of windows with about as many."""
    if math.prod(shape) <= budget:
        return [Box.of(shape)]
    window = vec(map(min, shape, window or ((8, 64, 64) if shape[0] > 1 else (1, 128, 128))))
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
    """The values that become 0 and 100 in each channel."""
    channels = image.info.channels
    budget = min(2**22, 2**26 // channels)
    values, differences, saw_all = survey(image, budget, _with_differences)
    if not (len(values) or saw_all):
        values, differences, saw_all = survey(image, budget, _with_differences, [image.whole.size])
    if not len(values):
        return ((0.0, 100.0),) * channels
    samples = [np.ascontiguousarray(sample) for sample in values.T]
    constant = [c for c, sample in enumerate(samples) if sample.min() == sample.max()]
    for c in constant:
        seen = "" if saw_all else " wherever the survey looked"
        log.warning("channel %s is constant%s, and adds nothing", image.table.label(image.channels[c]), seen)
    varying = max(channels - len(constant), 1)
    return tuple(map_ahead(lambda c: automatic_range(samples[c], differences[:, c], varying), range(channels)))


def survey_percentiles(image: Image, percents: Sequence[float]) -> tuple[tuple[float, ...], ...]:
    """Find these percentiles of each channel. The result is empty if the survey finds no unmasked pixel."""
    values, _, _ = survey(image, min(2**20, 2**24 // image.info.channels), _with_differences)
    if not len(values):
        return ()
    return tuple(tuple(map(float, np.percentile(sample, percents, method="lower"))) for sample in values.T)


def survey_values(image: Image, channel: int) -> np.ndarray:
    """Sample the values of any one channel."""
    return survey(image, 2**22, partial(_unmasked, channels=[channel]))[0][:, 0]


def survey_range(image: Image, channel: int) -> Range:
    """Find the automatic range of any one channel. Flat stretches, such as padding, do not count."""

    def changes(_: Image, box: Box) -> tuple[np.ndarray, np.ndarray]:
        values = _unmasked(image, box, [channel])[0][:, 0]
        differences = np.abs(np.diff(values.astype(float), prepend=values[:1]))
        return values[differences != 0], differences[differences != 0]

    values, differences, _ = survey(image, 2**20, changes)
    return automatic_range(values, differences, 1) if len(values) else (0.0, 100.0)


def survey_neighbours(image: Image) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of unmasked x-neighbours: the left ones and the right ones, each as (pixel, channel)."""
    budget = min(2**22, 2**26 // image.info.channels)
    left, right, _ = survey(image, budget, lambda _, box: _neighbours(image.read_uncropped(box)))
    return _thinned(left), _thinned(right)


def survey_colours(image: Image) -> Colours | None:
    """The colours of `colour_channels`, as corrected. None if the survey finds no unmasked pixel."""
    return survey_bright_field(image)[0]


def survey_bright_field(image: Image) -> tuple[Colours | None, BrightField | None]:
    """Survey the colours, and for stains on glass also their `BrightField`."""
    channels, rgb = colour_channels(image)
    budget = min(2**22, 2**26 // len(channels))
    values = everywhere = _thinned(survey(image, budget, partial(_unmasked, channels=channels))[0])
    if not (len(values) and rgb):
        return Colours.of_channels(values) if len(values) else None, None
    if image.has_mask:
        everywhere = _thinned(survey(image, budget, partial(_without_mask, channels=channels))[0])
    colours = Colours.of_rgb(values, everywhere)
    return colours, None if image.info.crs else BrightField.of(values, everywhere, colours)


def colour_channels(image: Image) -> tuple[list[int], bool]:
    """The file's channels that the selected ones come from, and whether they are the three of RGB."""
    table = image.table
    colours = table.colours if table.is_rgb or table.has_stains else None
    if colours and image.stored_dtype in (np.uint8, np.uint16) and set(image.sources) <= set(colours):
        return colours, True
    return image.sources, False


def survey_magnitudes(image: Image, channels: list[int]) -> list[tuple[float, float]]:
    """Find the 99th percentile and the largest of each channel's magnitudes other than 0; else 0 and 0."""

    def sample(_: Image, box: Box) -> tuple[np.ndarray, np.ndarray]:
        values = np.stack([*image.read_apart(box, channels)], axis=-1, dtype=float).reshape(-1, len(channels))
        return values[(np.abs(values) > 0).any(axis=1)], values[:0]

    values, _, _ = survey(image, min(2**20, 2**22 // len(channels)), sample, _CLOSER[:2])
    samples = (sample[sample > 0] for sample in np.abs(values).T)
    return [
        (float(np.percentile(sample, 99, method="lower")), float(sample.max())) if len(sample) else (0.0, 0.0)
        for sample in samples
    ]


def survey(
    image: Image,
    budget: int,
    sample: Callable[[Image, Box], tuple[np.ndarray, np.ndarray]],
    factors: Sequence[int] = _CLOSER,
    *,
    window: Vec | None = None,
    enough: int = _ENOUGH,
) -> tuple[np.ndarray, np.ndarray, bool]:
    """The two arrays that `sample` gives for each window, joined, and whether the entire image was read.

    It reads each of `factors` times the budget in turn, until the first array has `enough` rows.
    """
    shape = image.whole.shape
    for factor in factors:
        saw_all = image.whole.size <= factor * budget
        if saw_all and factor > 1:
            grid = Grid(shape, (1, 1024, 1024) if shape[0] == 1 else (16, 256, 256))
            windows = [grid.box(index) for index in range(len(grid))]
        else:
            windows = survey_windows(shape, factor * budget, window)
        first, second = map(np.concatenate, zip(*map_ahead(partial(sample, image), windows), strict=True))
        if saw_all or len(first) >= enough:
            break
    return first, second, saw_all


def _thinned(values: np.ndarray) -> np.ndarray:
    return values[:: len(values) // _KEPT | 1]  # an odd step does not keep to the same columns of a window


def _with_differences(image: Image, box: Box) -> tuple[np.ndarray, np.ndarray]:
    """The unmasked pixels, and the absolute differences of x-neighbours among them."""
    pixels = image.read_uncropped(box)
    left, right = _neighbours(pixels)
    exact = np.float32 if left.dtype.itemsize <= 2 else np.float64
    return _rows(pixels.values, pixels.valid), np.abs(right.astype(exact) - left)


def _unmasked(image: Image, box: Box, channels: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Sample some channels at the pixels where neither they nor the selected channels are masked."""
    pixels = image.read_masked(box, channels)
    values = _rows(pixels.values, pixels.valid)
    return values, values[:0]


def _without_mask(image: Image, box: Box, channels: list[int]) -> tuple[np.ndarray, np.ndarray]:
    pixels = image.read_channels(box, channels)
    values = _rows(pixels.values, pixels.valid)
    return values, values[:0]


def _neighbours(pixels: Pixels) -> tuple[np.ndarray, np.ndarray]:
    pairs = None if pixels.valid is None else pixels.valid[..., :-1] & pixels.valid[..., 1:]
    return _rows(pixels.values[:, :, :-1], pairs), _rows(pixels.values[:, :, 1:], pairs)


def _rows(values: np.ndarray, chosen: np.ndarray | None) -> np.ndarray:
    return values.reshape(-1, values.shape[-1]) if chosen is None else values[chosen]
