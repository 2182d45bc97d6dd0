"""How an image differs from those that a model was trained on, and what `features.calibrate: auto` does about it.

It corrects three differences that cannot come from the specimen: the scale and offset that a band states, the colour
of the glass, and the strength of the counterstain, which a negative slide has too. It refuses the others.
"""

import statistics
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pipeline.algorithms.features import Pixels, Range
from pipeline.backends import get_backend
from pipeline.base.errors import UserError
from pipeline.base.redaction import logger_for
from pipeline.config import Config
from pipeline.methods.svm.model import Model
from pipeline.methods.svm.spec import PERCENTS, UNSTATED, FeatureSpec, ImageValues, stated_calibration
from pipeline.sources.channels.correction import MOST_GAIN, Colours, Correction, ModelView
from pipeline.sources.image import Image
from pipeline.sources.survey import colour_channels

log = logger_for(__name__)

_BULK = PERCENTS.index(5), PERCENTS.index(95)
_MARGIN = 0.2  # of the trained range, by which the bulk of an image's values may pass it
# The ratios by which an image may pass those in training, and still be like them.
_BACKGROUND = 1.05
_COUNTERSTAIN = 1.45  # it differs by up to 1.35 between fields of one stain and scanner, and 1.6 between scanners
_DENSITY = 1.8  # of the strong stain, which differs by up to 1.6 between those parts
_MOST_WHITE = 1.5  # a background that differs by more is not glass under another light
_NO_GLASS = 1.25  # from this on, a background that is one of the training images' colours is taken for a stain
_STEPS = 16  # in a feature unit, when modes are corrected


def model_view(config: Config, image: Image) -> ModelView | None:
    """How `svm.model` must see an image, if not as it is. With `calibrate: auto`, refuse one that does not fit."""
    spec, model = Model.load(config.inputs["svm.model"]).spec, f"svm.model {config.inputs['svm.model']}"
    view = ModelView(None, image.table.applied_for(spec.recipe.derive_from if spec.recipe else "physical"))
    if config.features.calibrate == "auto" and any(each.colours for each in spec.trained_on):
        view, misfit = _safely_corrected(image, spec, view)
        if misfit:
            raise UserError(
                f"{config.input.path} does not fit {model}: {misfit}. Add an image like it to the training images, or "
                "set features.calibrate: to image if it has some background and every stain; to batch if all inputs "
                "come from one scanner; or to none, to classify it as it is"
            )
    elif misfit := _misfit(image.as_seen(view), spec, config.features.calibrate):
        log.warning(
            "the values of %s lie outside those that %s was trained on, so its classes may be wrong: %s",
            config.input.path, model, misfit,
        )  # fmt: skip
    return view if view.correction or (spec.recipe and view.applied != image.table.applied) else None


def _safely_corrected(image: Image, spec: FeatureSpec, view: ModelView) -> tuple[ModelView, str | None]:
    """The view with the correction of `calibrate: auto`, and in words a difference from training that remains."""
    trained, misfit = spec.trained_on, None
    found = ImageValues.of(image.as_seen(view), any(each.bright_field for each in trained))
    if theirs := other_calibration(image, trained):
        applied = {c: theirs.get(c, pair) for c, pair in view.applied.items()}
        view = ModelView(_rescaling(image, theirs), applied)
    else:
        correction, misfit = _bright_field_correction(image, found, trained)
        view = ModelView(correction, view.applied)
    if view.correction and not misfit:
        if spec.over != "pixels" and max(image.channels) >= image.stored_channels:
            return (
                view,
                f"its colours differ, which a model over the {spec.over} of added channels cannot correct for itself",
            )
        log.info("features.calibrate auto corrects what the model sees of %s", image.raster.name)
        found = ImageValues.of(image.as_seen(view), colours=False)
    return view, misfit or _other_range(image, found.percentiles, trained, None)


def _misfit(image: Image, spec: FeatureSpec, calibrate: str) -> str | None:
    """In words, how an image that the user has chosen to classify differs from those in training."""
    trained = spec.trained_on
    if theirs := other_calibration(image, trained):
        return describe_calibration(image, theirs)
    in_rgb = calibrate != "image" and any(each.colours and each.colours.density for each in trained)
    found = ImageValues.of(image, in_rgb)
    colours = found.colours and _other_colours(found.colours, trained, image.correction is not None)
    return colours or _other_range(image, found.percentiles, trained, spec.scaling.ranges)


def corrected_table(
    table: dict[str, np.ndarray], correction: Correction, image: Image, spec: FeatureSpec
) -> dict[str, np.ndarray]:
    """A label set's table with the modes, means and deviations that corrected pixels would give."""
    seen, channels = dict(table), image.channels
    if not len(table["size"]):
        return seen
    for c, channel in enumerate(channels):
        if channel in correction.channels:
            means = (name for name in table if name.endswith(f"mean_{c}"))  # of the whole, and of compartments
            seen |= {name: correction.corrected(table[name], channel) for name in means}
            seen[f"std_{c}"] = correction.corrected(table[f"mean_{c}"] + table[f"std_{c}"], channel) - seen[f"mean_{c}"]
    if spec.meanshift is None:
        return seen
    features = spec.scaling.feature_map(image.info, _STEPS)
    modes = np.array([table[f"mode_{c}"] for c in range(len(channels))]) * features.steps_per_unit
    colours = features.to_pixels(np.rint(modes).astype(np.int32)[:, None, None], image.dtype)
    colours = np.ascontiguousarray(np.moveaxis(colours, 0, -1))
    correction.apply(colours.copy(), channels, colours)
    modes = get_backend("cpu").features(Pixels(colours), features).values[:, 0, 0] / features.steps_per_unit
    return seen | {f"mode_{c}": mode for c, mode in enumerate(modes)}


def other_calibration(image: Image, trained: Sequence[ImageValues]) -> dict[int, tuple[float, float]]:
    """By the file's channel, the (scale, offset) in training, where the image states another."""
    ours = stated_calibration(image)
    if not trained or any(np.allclose(ours, each.calibration, 1e-6, 0) for each in trained):
        return {}
    pairs = zip(image.channels, ours, trained[0].calibration, strict=True)
    return {c: theirs for c, own, theirs in pairs if UNSTATED not in (own, theirs) and own != theirs}


def describe_calibration(image: Image, theirs: dict[int, tuple[float, float]]) -> str:
    """The first difference that `other_calibration` found, in words."""
    channel, (scale, offset) = next(iter(theirs.items()))
    own_scale, own_offset = image.table.calibration[channel]
    return (
        f"its band {image.table.name(channel)} has the scale {own_scale:g} and the offset {own_offset:g}, "
        f"not {scale:g} and {offset:g}"
    )


def _rescaling(image: Image, theirs: dict[int, tuple[float, float]]) -> Correction:
    """The correction that stores an image's physical values as the training images stored theirs."""

    def stored(pairs: Sequence[tuple[float, float]]) -> Colours:
        low, high = (tuple((value - offset) / scale for scale, offset in pairs) for value in (0, 1))
        return Colours(low, high)

    return Correction(tuple(theirs), stored([image.table.calibration[c] for c in theirs]), stored([*theirs.values()]))


def _bright_field_correction(
    image: Image, found: ImageValues, trained: Sequence[ImageValues]
) -> tuple[Correction | None, str | None]:
    """The safe correction of a bright-field image, and in words any difference from training that it leaves."""
    known = [(each.colours, each.bright_field) for each in trained if each.colours and each.bright_field]
    if not (known and found.colours and found.colours.density):
        return None, None
    colours, fields = zip(*known, strict=True)
    white, density = np.array(found.colours.high), found.colours.density
    whites = [each.high for each in colours]
    by_background = white / np.median(whites, axis=0)
    if _is_outside(by_background, _NO_GLASS) and any(each.has_colour(white) for each in fields):
        return None, None
    if _is_outside(by_background, _MOST_WHITE):
        return None, _other_background(found.colours, whites)
    if found.bright_field is None:
        return None, "most of it is far darker than its background"

    # In dense tissue the background is tinted by the stains. The light has changed only if the brightest pixels agree.
    own = found.bright_field
    brightest = [each.brightest for each in fields]
    past = _agreed(_past(white, whites), _past(own.brightest, brightest))
    gain, weak = 1.0, 1.0
    densities = [each.density for each in colours]
    counterstains = [each.counterstain for each in fields if each.counterstain]
    if own.counterstain and counterstains:
        if _is_outside(_past(own.counterstain, counterstains), _COUNTERSTAIN):
            # A weak counterstain beside a strong stain of the usual density is no reason to darken that stain.
            gain = min(statistics.median(counterstains) / own.counterstain, max(max(densities) / density, 1))
            gain = min(max(gain, 1 / MOST_GAIN), MOST_GAIN)
        weak = float(_past(gain * own.counterstain, counterstains))
    strong = float(_past(gain * density, densities))

    misfit = None
    may_lack_a_stain = bool(counterstains) or not own.is_stained
    if strong > _DENSITY or (strong < 1 / _DENSITY and not may_lack_a_stain):
        misfit = f"its strong stain has {strong / gain:.2g} times the optical density"
    elif _is_outside(weak, _DENSITY):
        misfit = f"its counterstain has {weak / gain:.2g} times the optical density, unlike its other stains"
    if gain == 1 and not _is_outside(past, _BACKGROUND):
        return None, misfit
    shift = _agreed(by_background, np.divide(own.brightest, np.median(brightest, axis=0)))
    wanted = replace(found.colours, high=tuple((white / shift).tolist()), density=gain * density)
    return Correction(tuple(colour_channels(image)[0]), found.colours, wanted), misfit


def _past(value: object, known: Sequence) -> np.ndarray:
    """The ratio by which a value passes the range of some known ones, which is 1 within it."""
    return np.asarray(value) / np.clip(np.asarray(value), np.min(known, axis=0), np.max(known, axis=0))


def _agreed(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of two estimates of some ratios, those nearer to 1; and 1 where they lie on either side of it."""
    return np.median([first, second, np.ones_like(first)], axis=0)


def _is_outside(ratios: np.ndarray | float, bound: float) -> bool:
    return bool(np.any(np.maximum(ratios, 1 / ratios) > bound))


def _other_range(
    image: Image, percentiles: Sequence[Sequence[float]], trained: Sequence[ImageValues], ranges: Sequence[Range] | None
) -> str | None:
    """In words, a channel whose bulk lies outside its values in training. `ranges` stand in for unknown ones."""
    if surveyed := [each.percentiles for each in trained if each.percentiles]:
        ranges = list(zip(np.min(surveyed, axis=(0, 2)).tolist(), np.max(surveyed, axis=(0, 2)).tolist(), strict=True))
    for channel, own, (low, high) in zip(image.channels, percentiles, ranges or (), strict=False):
        start, stop = (own[at] for at in _BULK)
        if start < low - _MARGIN * (high - low) or stop > high + _MARGIN * (high - low):
            return (
                f"channel {image.table.label(channel)} has {own[0]:.6g} to {own[-1]:.6g}, "
                f"and in training had {low:.6g} to {high:.6g}"
            )
    return None


def _other_colours(found: Colours, trained: Sequence[ImageValues], corrected: bool) -> str | None:
    """How an RGB image's colours differ from those of all training images, in words, if they do."""
    others = [each.colours for each in trained if each.colours and each.colours.is_like(found)]
    if found.density is None or not others:
        return None
    whites, differences = [each.high for each in others], []
    if _is_outside(_past(found.high, whites), _BACKGROUND):
        differences.append(_other_background(found, whites))
    ratio = _past(found.density, [each.density for each in others])
    # With its batch's scanner corrected for, a pale slide is one with little stain.
    if ratio > _DENSITY or (ratio < 1 / _DENSITY and not corrected):
        differences.append(f"its strong stain has {ratio:.2g} times the optical density")
    return ", and ".join(differences) or None


def _other_background(found: Colours, whites: Sequence[Sequence[float]]) -> str:
    ours, theirs = (", ".join(f"{value:.0f}" for value in white) for white in (found.high, np.median(whites, 0)))
    return f"its background is RGB ({ours}), not ({theirs})"
