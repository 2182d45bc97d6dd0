"""Tell tissue from glass on a bright-field slide.

Only the pixels of the level that is segmented take part. A coarser level would be cheaper to read, but each program
makes its pyramid in its own way, so the labels would depend on the container.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pipeline.algorithms.features import Pixels
from pipeline.base.errors import UserError
from pipeline.base.geometry import Box, ceil_div, vec
from pipeline.base.idle_threads import map_ahead
from pipeline.base.redaction import logger_for
from pipeline.sources.image import Image
from pipeline.sources.survey import survey_windows

log = logger_for(__name__)

_BIN = 8  # pixels along y and x of a bin, whose pixels are judged together
_AREA = _BIN * _BIN
_REACH = 4  # bins; a gap of twice as many among stained ones is pale tissue
MARGIN = (2 * _REACH + 1) * _BIN - 1  # the most pixels around a box that decide its tissue
_PATCH = 4  # bins along y and x over which glass is flat
# In 255ths of white. Glass is at least this bright, this grey and this flat; tissue is this much darker.
_BRIGHT, _GREY, _FLAT, _STAIN = 170, 30, 5, 6
_DARK = 40  # in all colours; no stain is darker over much of a slide
_MUCH = 0.05  # of a slide


@dataclass(frozen=True)
class Glass:
    """The colour of a slide's glass. A bin is stained if its sum in any colour is under that colour's floor."""

    floors: tuple[int, ...]

    def tissue(self, image: Image, box: Box, read_file: Callable[[Box, list[int]], Pixels]) -> np.ndarray:
        """The pixels of a box that are tissue: the stained bins, and the small gaps among them."""
        bins = Box(
            vec((box.start[0], *(at // _BIN for at in box.start[1:]))),
            vec((box.stop[0], *(ceil_div(at, _BIN) for at in box.stop[1:]))),
        ).grow((0, 2 * _REACH, 2 * _REACH))
        wanted = Box(*(vec((z, y * _BIN, x * _BIN)) for z, y, x in (bins.start, bins.stop)))
        window = wanted & image.whole
        sums = _bin_sums(read_file(window, _colours(image)), int(np.iinfo(image.stored_dtype).max))
        stained = np.zeros(bins.shape, bool)
        corner = (at // _BIN for at in window.within(wanted).start)
        stained[Box.of(sums.shape[:3]).shift(corner).slices] = (sums < self.floors).any(axis=-1)
        if not stained.any():
            return np.zeros(box.shape, bool)
        closed = ~_dilate(~_dilate(stained))
        inner = wanted.grow((0, -2 * _REACH * _BIN, -2 * _REACH * _BIN))
        return closed.repeat(_BIN, axis=2).repeat(_BIN, axis=1)[box.within(inner).slices]


def find_glass(image: Image) -> Glass | None:
    """Find the glass of a slide, as the flat, bright and grey patches of a survey. None if it is all tissue.

    It takes their 10th percentile, which allows for shading and for white padding.
    """
    colours = _colours(image)
    is_colour = len(colours) == 3 and image.stored_dtype in (np.uint8, np.uint16)
    if not is_colour and not (len(colours) == 1 and image.stored_dtype == np.uint8):
        raise UserError(
            f"mask: tissue is for bright-field slides, but {image.raster.name} has {len(colours)} channels of "
            f"{image.stored_dtype}: use a threshold, such as {{channel: 0, above: 100}}"
        )

    def survey(box: Box) -> tuple[np.ndarray, np.ndarray]:
        pixels = image.read_file(box, colours)
        sums = _bin_sums(pixels, 0)
        return sums, sums[(sums == _bin_sums(pixels, 1)).all(axis=-1)]  # the second has no bin with a masked pixel

    surveyed, whole_bins = zip(*map_ahead(survey, survey_windows(image.whole.shape, 2**22)), strict=True)
    sums = np.stack(surveyed).astype(np.int64)
    step = _AREA if image.stored_dtype == np.uint8 else sums.max() / 255  # a camera of 12 bits fills few of 16
    rows, columns = (length // _PATCH for length in sums.shape[2:4])
    patches = sums[:, :, : rows * _PATCH, : columns * _PATCH]
    patches = patches.reshape(len(sums) * sums.shape[1] * rows, _PATCH, columns, _PATCH, len(colours))
    darkest, brightest = (extreme(patches, axis=(1, 3)).reshape(-1, len(colours)) for extreme in (np.min, np.max))
    is_flat, is_grey = (brightest - darkest).max(axis=1) <= _FLAT * step, np.ptp(darkest, axis=1) <= _GREY * step
    glass = darkest[is_flat & is_grey & (darkest.min(axis=1) > _BRIGHT * step)]
    if len(glass) <= 0.01 * len(darkest):
        _check_all_tissue(image.raster.name, np.concatenate(whole_bins), darkest[is_flat], len(darkest), step)
        log.warning(
            "mask: tissue found no glass in %s, nor any other background, and keeps all of it", image.raster.name
        )
        return None
    return Glass(tuple(int(level - _STAIN * step) for level in np.percentile(glass, 10, axis=0, method="lower")))


def _check_all_tissue(name: str, bins: np.ndarray, flat: np.ndarray, patches: int, step: float) -> None:
    """Refuse an image whose background is not clear glass. `bins` and the `flat` ones of all `patches` are sums."""
    if not len(bins):
        return
    advice = "use a threshold, such as {{channel: 0, {}}}, or a mask file".format
    if np.mean(bins.max(axis=1) <= _DARK * step) > _MUCH:
        raise UserError(f"mask: tissue found no glass in {name}, but a dark background: {advice('above: 20')}")
    if np.count_nonzero(flat.sum(axis=1) >= 0.9 * np.percentile(bins.sum(axis=1), 99)) > _MUCH * patches:
        raise UserError(
            f"mask: tissue found no glass in {name}, but a flat background that is dim or tinted: "
            f"{advice('below: 140')}"
        )


def _colours(image: Image) -> list[int]:
    return [channel for channel in range(image.stored_channels) if channel != image.alpha]


def _bin_sums(pixels: Pixels, fill: int) -> np.ndarray:
    """(z, y, x, colour) sums. A bin at the edge repeats its last pixels, and masked pixels count as `fill`."""
    values = pixels.values
    if pixels.valid is not None:
        values = np.where(pixels.valid[..., None], values, fill)
    depth, height, width, colours = values.shape
    if height % _BIN or width % _BIN:
        values = np.pad(values, [(0, 0), (0, -height % _BIN), (0, -width % _BIN), (0, 0)], "edge")
    wide = np.uint16 if values.dtype == np.uint8 else np.uint32
    sums = values.reshape(depth, -1, _BIN, values.shape[2] * colours).sum(axis=2, dtype=wide)
    for apart in (4 * colours, 2 * colours, colours):  # whole rows add far faster than runs of _BIN pixels
        sums = sums[..., :-apart] + sums[..., apart:]
    return np.moveaxis(np.array([sums[..., colour :: _BIN * colours] for colour in range(colours)]), 0, -1)


def _dilate(bins: np.ndarray) -> np.ndarray:
    """Dilate the bins by `_REACH`. The result is smaller by that margin, where the answer is not known."""
    for _ in range(_REACH):
        rows = bins[:, :-2] | bins[:, 1:-1] | bins[:, 2:]
        bins = rows[..., :-2] | rows[..., 1:-1] | rows[..., 2:]
    return bins
