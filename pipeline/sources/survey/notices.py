"""What a user should know about how an input is read. A command says it once; workers say nothing."""

import logging
from functools import reduce

import numpy as np

from pipeline.base.errors import UserError
from pipeline.base.geometry import Box
from pipeline.base.idle_threads import map_ahead
from pipeline.base.redaction import logger_for
from pipeline.config.input import Selection
from pipeline.sources.image import Image
from pipeline.sources.placement.units import describe_sides
from pipeline.sources.survey import survey_windows

log = logger_for(__name__)

_SURVEYED = 2**20  # pixels
_LISTED = 6  # names of series


def announce_file(image: Image, selection: Selection) -> None:
    """Log the reader's warnings, and what was guessed or resampled."""
    raster = image.raster
    for warning in raster.warnings:
        log.warning("%s", warning)
    if selection.axes is None and image.stored_axes != raster.axes:
        depth = image.lengths["z"]
        log.info(
            "%s does not name its axis of length %d; taking it as z (input.axes can say otherwise)", raster.name, depth
        )
    if selection.resolution is not None:
        sides = describe_sides(image.info.pixel_size or image.info.ground_size or ())
        log.info("reading %s at %s, from level %d", raster.name, sides, raster.level)
        if min(image.ratios) < 0.87:
            log.warning("%s is enlarged %.3g times, which adds no detail", raster.name, 1 / float(min(image.ratios)))


def announce_series(image: Image, selection: Selection) -> None:
    """Say so if the file has other series. Labels, thumbnails and masks do not count."""
    raster = image.raster
    if raster.series - raster.auxiliary > 1:
        names = [f"{number} {name}" for number, name in enumerate(raster.series_names[:_LISTED]) if name]
        listed = f" ({', '.join(names)}{', ...' if raster.series > _LISTED else ''})" if names else ""
        log.log(
            logging.INFO if selection.series else logging.WARNING,
            "%s has %d series%s, and only series %d is read: input.series chooses it",
            raster.name, raster.series, listed, selection.series,
        )  # fmt: skip


def announce_time(image: Image) -> None:
    """Say so if the file has other time points."""
    if (times := image.lengths.get("t", 1)) > 1:
        log.log(
            logging.INFO if image.info.time else logging.WARNING,
            "%s has %d time points, and only time point %d is read: input.time chooses it, or takes all",
            image.raster.name, times, image.info.time,
        )  # fmt: skip


def check_white(image: Image, selection: Selection) -> None:
    """Refuse stains in 16-bit colours that are far from the white that their file implies."""
    table = image.table
    if not table.has_stains or selection.white or image.stored_dtype != np.uint16:
        return
    windows = survey_windows(image.whole.shape, _SURVEYED)
    brightest = max(map_ahead(lambda box: int(image.read_file(box, table.colours or []).values.max()), windows))
    if brightest > np.max(table.white) or 0 < brightest <= np.max(table.white) / 4:
        raise UserError(
            f"input.stains takes {table.white} for white in {image.raster.name}, but its brightest value is "
            f"{brightest}: set input.white to the glass's colour, or to the largest value that the camera gives"
        )


def check_alpha(image: Image, selection: Selection) -> None:
    """Refuse a band that is tagged as alpha but looks like data, as writers of TIFF tag any fourth band by default."""
    raster = image.raster
    if image.alpha is None or selection.channels or raster.reader in ("picture", "openslide"):
        return
    opaque = (1, 255, np.iinfo(image.stored_dtype).max if image.stored_dtype.kind != "f" else 1)

    def count(box: Box) -> tuple[int, int]:
        values = image.read_stored(box, [image.alpha or 0]).values
        return int((values != 0).sum()), int(np.isin(values, opaque).sum())

    shown, solid = np.sum(list(map_ahead(count, survey_windows(image.stored_shape, _SURVEYED))), axis=0)
    if 2 * solid < shown:
        raise UserError(
            f"channel {image.alpha} of {raster.name} is tagged as alpha, but its values look like data. If all "
            f"{image.stored_channels} channels are data, set input.axes to {image.stored_axes.replace('s', 'c')}; "
            f"to mask the pixels where it is 0, set input.channels to {image.channels}"
        )


def announce_partial_nodata(image: Image, selection: Selection) -> None:
    """Warn if `nodata_in` is all, and a survey finds pixels that are nodata in some channels only."""
    if image.nodata is None or selection.nodata_in != "all" or len(image.sources) == 1:
        return

    def count(box: Box) -> tuple[int, int]:
        pixels = image.read_stored(box, image.sources)
        partial = ~reduce(np.logical_and, image.data_in(pixels.values, image.sources))
        return int((partial if pixels.valid is None else partial & pixels.valid).sum()), box.size

    windows = survey_windows(image.stored_shape, min(_SURVEYED, 2**24 // len(image.sources)))
    found, seen = np.sum(list(map_ahead(count, windows)), axis=0)
    if found:
        log.warning(
            "%.3g%% of the pixels of %s are nodata (%s) in some bands only, and that value counts as data there: "
            "set input.nodata_in to any to mask them",
            100 * found / seen, image.raster.name, image.nodata,
        )  # fmt: skip
