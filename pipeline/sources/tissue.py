"""Tell tissue from glass on a bright-field slide.

Only the pixels of the level that is segmented take part. A coarser level would be cheaper to read, but each program
makes its pyramid in its own way, so the labels would depend on the container.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pipeline.algorithms.features import Pixels
from pipeline.errors import UserError
from pipeline.geometry import Box, ceil_div, vec
from pipeline.sources.image import Image
from pipeline.sources.windows import read_each, survey_windows

log = logging.getLogger(__name__)

CELL = 8  # pixels along y and x that are judged together
_AREA = CELL * CELL
# In 255ths of white. Glass is at least this bright, this grey, and this like the next cell; tissue is this much darker.
_BRIGHT, _GREY, _FLAT, _STAIN = 170, 30, 2, 10


@dataclass(frozen=True)
class Glass:
    """What the survey found: a cell is stained if its sum in any colour is under that colour's floor."""

    floors: tuple[int, ...]

    def tissue(self, image: Image, box: Box, look: Callable[[Box, list[int]], Pixels]) -> np.ndarray:
        """The stained cells, and the gaps of up to two cells among them."""
        cells = Box(
            vec((box.start[0], *(at // CELL for at in box.start[1:]))),
            vec((box.stop[0], *(ceil_div(at, CELL) for at in box.stop[1:]))),
        ).grow((0, 2, 2))
        wanted = Box(*(vec((z, y * CELL, x * CELL)) for z, y, x in (cells.start, cells.stop)))
        window = wanted & image.whole
        sums = _cell_sums(look(window, _colours(image)), int(np.iinfo(image.dtype).max))
        stained = np.zeros(cells.shape, bool)
        corner = (at // CELL for at in window.within(wanted).start)
        stained[Box.of(sums.shape[:3]).shift(corner).slices] = (sums < self.floors).any(axis=-1)
        closed = ~_spread(~_spread(stained))
        inner = wanted.grow((0, -2 * CELL, -2 * CELL))
        if not closed.any():
            return np.zeros(box.shape, bool)
        return closed.repeat(CELL, axis=2).repeat(CELL, axis=1)[box.within(inner).slices]


def find_glass(image: Image) -> Glass | None:
    """Survey a slide for flat, bright and grey cells. Their darker tenth allows for shading and for white padding."""
    colours = _colours(image)
    is_colour = len(colours) == 3 and image.dtype in (np.uint8, np.uint16)
    if not is_colour and not (len(colours) == 1 and image.dtype == np.uint8):
        raise UserError(
            f"mask: tissue is for bright-field slides, but {image.raster.name} has {len(colours)} channels of "
            f"{image.dtype}: use a threshold, such as {{channel: 0, above: 100}}"
        )
    windows = survey_windows(image.whole.shape, 2**22)
    sums = np.stack(read_each(lambda box: _cell_sums(image.read_channels(box, colours), 0), windows)).astype(np.int64)
    step = _AREA if image.dtype == np.uint8 else sums.max() / 255  # a camera of 12 bits fills few of 16
    cells, flat = sums[..., 1:, :], np.abs(np.diff(sums, axis=-2)).max(axis=-1) <= _FLAT * step
    glass = cells[flat & (cells.min(axis=-1) > _BRIGHT * step) & (np.ptp(cells, axis=-1) <= _GREY * step)]
    if len(glass) <= 0.005 * flat.size:
        log.warning(
            "mask: tissue found no glass in %s and keeps all of it; a dark ground needs a threshold", image.raster.name
        )
        return None
    return Glass(tuple(int(level - _STAIN * step) for level in np.percentile(glass, 10, axis=0, method="lower")))


def _colours(image: Image) -> list[int]:
    return [channel for channel in range(image.stored_channels) if channel != image.alpha]


def _cell_sums(pixels: Pixels, fill: int) -> np.ndarray:
    """(z, y, x, colour) sums. A cell at the edge repeats its last pixels, and masked pixels count as `fill`."""
    values = pixels.values
    if pixels.valid is not None:
        values = np.where(pixels.valid[..., None], values, fill)
    depth, height, width, colours = values.shape
    if height % CELL or width % CELL:
        values = np.pad(values, [(0, 0), (0, -height % CELL), (0, -width % CELL), (0, 0)], "edge")
    wide = np.uint16 if values.dtype == np.uint8 else np.uint32
    rows = values.reshape(depth, -1, CELL, values.shape[2] * colours).sum(axis=2, dtype=wide)
    columns = rows.reshape(depth, rows.shape[1], -1, CELL * colours)
    return np.stack([sum(columns[..., at] for at in range(c, CELL * colours, colours)) for c in range(colours)], -1)


def _spread(cells: np.ndarray) -> np.ndarray:
    """Whether any of each 3 x 3 cells is set. The result lacks the outermost cells."""
    rows = cells[:, :-2] | cells[:, 1:-1] | cells[:, 2:]
    return rows[..., :-2] | rows[..., 1:-1] | rows[..., 2:]
