"""The pixel values that a model was trained on, and warnings for an image whose values are unlike them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.algorithms.features import Range
from pipeline.sources.image import Image
from pipeline.sources.survey import survey_percentiles

log = logging.getLogger(__name__)

PERCENTS = (0.1, 1.0, 5.0, 25.0, 50.0, 75.0, 95.0, 99.0, 99.9)
_BULK = PERCENTS.index(5), PERCENTS.index(95)
_MARGIN = 0.2  # of the trained range, by which the bulk of an image's values may pass it


@dataclass(frozen=True)
class ImageValues:
    """A summary of one image's selected channels."""

    percentiles: tuple[tuple[float, ...], ...]  # for each channel, at `PERCENTS`; empty if all pixels are masked
    calibration: tuple[tuple[float, float], ...]  # each channel's stated (scale, offset)

    @classmethod
    def of(cls, image: Image) -> "ImageValues":
        """From a survey of the uncropped image."""
        info = image.info
        return cls(survey_percentiles(image, PERCENTS), info.calibration or ((1.0, 0.0),) * info.channels)

    def fits(self, channels: int) -> bool:
        """Whether it has the right lengths, as one from a file may not."""
        lengths = [len(each) for each in self.percentiles]
        return len(self.calibration) == channels and lengths in ([], [len(PERCENTS)] * channels)


def warn_of_other_values(
    image: Image, trained: Sequence[ImageValues], ranges: Sequence[Range] | None, name: str, model: str
) -> None:
    """Warn if an image's calibration or values differ from those in training.

    `ranges` are the model's feature ranges, which stand in if it has no summaries. `name` and `model` are for messages.
    """
    if surveyed := [each.percentiles for each in trained if each.percentiles]:
        ranges = list(zip(np.min(surveyed, axis=(0, 2)).tolist(), np.max(surveyed, axis=(0, 2)).tolist(), strict=True))
    if not ranges:
        return
    found = ImageValues.of(image)
    if trained:
        warn_of_other_calibration(found, trained, name, model)
    for channel, percentiles, (low, high) in zip(image.channels, found.percentiles, ranges, strict=False):
        start, stop = (percentiles[at] for at in _BULK)
        if start < low - _MARGIN * (high - low) or stop > high + _MARGIN * (high - low):
            log.warning(
                "the values of %s lie outside the range that %s was trained on, so its classes may be wrong: "
                "channel %d has %.6g to %.6g, and in training had %.6g to %.6g",
                name, model, channel, percentiles[0], percentiles[-1], low, high,
            )  # fmt: skip
            return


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
