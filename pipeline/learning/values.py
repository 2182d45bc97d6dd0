"""The pixel values that a model was trained on, and warnings for an image whose values are unlike them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.algorithms.features import Range
from pipeline.sources.correction import Colours
from pipeline.sources.image import Image
from pipeline.sources.survey import survey_colours, survey_percentiles

log = logging.getLogger(__name__)

PERCENTS = (0.1, 1.0, 5.0, 25.0, 50.0, 75.0, 95.0, 99.0, 99.9)
_BULK = PERCENTS.index(5), PERCENTS.index(95)
_MARGIN = 0.2  # of the trained range, by which the bulk of an image's values may pass it
_BACKGROUND = 1.05  # the ratio by which a colour of the background may pass those in training
_DENSITY = 1.8  # and that for the stain's density, which differs by up to 1.6 between the parts of one slide


@dataclass(frozen=True)
class ImageValues:
    """A summary of one image's selected channels."""

    percentiles: tuple[tuple[float, ...], ...]  # for each channel, at `PERCENTS`; empty if all pixels are masked
    calibration: tuple[tuple[float, float], ...]  # each channel's stated (scale, offset)
    colours: Colours | None = None  # the first released models have none

    @classmethod
    def of(cls, image: Image, colours: bool = True) -> "ImageValues":
        """From surveys of the uncropped image."""
        calibration = image.info.calibration or ((1.0, 0.0),) * image.info.channels
        return cls(survey_percentiles(image, PERCENTS), calibration, survey_colours(image) if colours else None)

    def fits(self, channels: int) -> bool:
        """Whether it has the right lengths, as one from a file may not."""
        lengths = [len(each) for each in self.percentiles]
        if self.colours and not self.colours.is_valid:
            return False
        return len(self.calibration) == channels and lengths in ([], [len(PERCENTS)] * channels)


def warn_of_other_values(
    image: Image, trained: Sequence[ImageValues], ranges: Sequence[Range] | None, name: str, model: str, matched: bool
) -> None:
    """Warn if an image's calibration or values differ from those in training.

    `ranges` are the model's feature ranges, which stand in if it has no summaries. `name` and `model` are for messages.
    `matched` says that this image's own colours have been brought to those in training.
    """
    if surveyed := [each.percentiles for each in trained if each.percentiles]:
        ranges = list(zip(np.min(surveyed, axis=(0, 2)).tolist(), np.max(surveyed, axis=(0, 2)).tolist(), strict=True))
    if not ranges:
        return
    found = ImageValues.of(image, not matched and any(each.colours and each.colours.density for each in trained))
    if trained:
        warn_of_other_calibration(found, trained, name, model)
    if found.colours and (difference := _other_colours(found.colours, trained, image.correction is not None)):
        advice = "That is after calibration" if image.correction else "If its scanner differs, set features.calibrate"
        log.warning(
            "the colours of %s lie outside those that %s was trained on, so its classes may be wrong: %s. %s",
            name, model, difference, advice,
        )  # fmt: skip
        return
    for channel, percentiles, (low, high) in zip(image.channels, found.percentiles, ranges, strict=False):
        start, stop = (percentiles[at] for at in _BULK)
        if start < low - _MARGIN * (high - low) or stop > high + _MARGIN * (high - low):
            log.warning(
                "the values of %s lie outside the range that %s was trained on, so its classes may be wrong: "
                "channel %s has %.6g to %.6g, and in training had %.6g to %.6g",
                name, model, image.table.label(channel), percentiles[0], percentiles[-1], low, high,
            )  # fmt: skip
            return


def _other_colours(found: Colours, trained: Sequence[ImageValues], corrected: bool) -> str | None:
    """How an RGB image's colours differ from those of all training images, in words, if they do."""
    others = [each.colours for each in trained if each.colours and each.colours.is_like(found)]
    if found.density is None or not others:
        return None
    whites, densities = np.array([each.high for each in others]), [each.density or 0 for each in others]
    differences = []
    if ((found.high > _BACKGROUND * whites.max(axis=0)) | (found.high < whites.min(axis=0) / _BACKGROUND)).any():
        ours, theirs = (", ".join(f"{value:.0f}" for value in white) for white in (found.high, np.median(whites, 0)))
        differences.append(f"its background is RGB ({ours}), not ({theirs})")
    ratio = found.density / min(max(found.density, min(densities)), max(densities))
    # With its batch's scanner corrected for, a pale slide is one with little stain.
    if ratio > _DENSITY or (ratio < 1 / _DENSITY and not corrected):
        differences.append(f"its strong stain has {ratio:.2g} times the optical density")
    return ", and ".join(differences) or None


def warn_of_other_calibration(found: ImageValues, others: Sequence[ImageValues], name: str, owner: str) -> None:
    """Warn if the same stored value means something else in an image than in all of `others`."""
    if any(np.allclose(found.calibration, each.calibration, 1e-6, 0) for each in others):
        return
    pairs = zip(found.calibration, others[0].calibration, strict=True)
    ours, theirs = next(pair for pair in pairs if not np.allclose(*pair, 1e-6, 0))
    log.warning(
        "a band of %s has the scale %g and the offset %g, which are not applied, and differ from those in training "
        "(%g and %g, for %s): the classes may be wrong",
        name, *ours, *theirs, owner,
    )  # fmt: skip
