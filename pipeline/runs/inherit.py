"""The settings and the colours that a run inherits from a model or from earlier regions."""

import math
from typing import TYPE_CHECKING

from pipeline.algorithms.features import Range
from pipeline.base.errors import UserError
from pipeline.base.redaction import logger_for
from pipeline.config import Config
from pipeline.config.input import InputConfig
from pipeline.config.methods import THINGS
from pipeline.config.schema import MeanShiftConfig
from pipeline.methods.meanshift.reuse import ReusedRegions
from pipeline.sources import FileSource, open_image
from pipeline.sources.channels.correction import Colours, Correction
from pipeline.sources.image import Image
from pipeline.sources.placement import ratios_for
from pipeline.sources.placement.resample import MOST_COARSER, MOST_FINER
from pipeline.sources.survey import colour_channels, survey_colours
from pipeline.sources.survey.scaling import Scaling, choose_scaling
from pipeline.tasks import NOTHING_SHARED, Shared

if TYPE_CHECKING:
    from pipeline.methods.svm.spec import FeatureSpec

log = logger_for(__name__)


def _model_spec(config: Config) -> "FeatureSpec":
    from pipeline.methods.svm.model import Model  # only a run with an SVM imports that method

    return Model.load(config.inputs["svm.model"]).spec


def with_model_keys(config: Config) -> Config:
    """The config with the added channels of its `svm.model`, and its `objects` section if the config has none."""
    path = config.inputs["svm.model"]
    spec = _model_spec(config)
    keys = spec.recipe.added_to(config.input, f"svm.model {path}") if spec.recipe else config.input
    if spec.meanshift and spec.recipe and spec.recipe.derive and spec.recipe.derive_from != keys.derive_from:
        keys = _with_formulas_of_regions(keys, spec.recipe.derive, spec.recipe.derive_from, f"svm.model {path}")
    return config.model_copy(update={"input": keys, "objects": config.objects or spec.objects})


def _with_formulas_of_regions(keys: InputConfig, derive: dict[str, str], derive_from: str, model: str) -> InputConfig:
    """Bring `derive_from` from a model over regions, since the run's regions must be made of the model's channels."""
    with open_image(keys) as image:
        if not image.table.calibration:
            return keys
    if keys.derive_from == "stored" or set(keys.derive or ()) - set(derive):
        raise UserError(
            f"{model} was trained over regions with input.derive_from {derive_from}, which would apply to every "
            "formula of this run: set it so, or train the model again"
        )
    return keys.model_copy(update={"derive_from": derive_from})


def at_model_resolution(config: Config) -> Config:
    """The config with `input.resolution` set to the pixel size of its `svm.model`, if the image has another.

    A level or a resolution that the config chooses stays. `input.roi` is converted, so it still covers the same area.
    """
    keys = config.input
    if keys.level or keys.resolution is not None:
        return config
    spec = _model_spec(config)
    with open_image(keys) as image:
        if spec.pixel_size is None or not spec.has_other_pixel_size(image.info):
            return config
    ratios = ratios_for(spec.pixel_size, image.info)
    if min(ratios) < 1 / MOST_FINER or max(ratios) > MOST_COARSER:
        return config  # the model then refuses the image
    keys = keys.model_copy(update={"resolution": spec.pixel_size})
    if keys.roi:
        with open_image(keys.model_copy(update={"roi": None})) as resampled:
            spans = zip("zyx", image.crop.slices, ratios, resampled.whole.shape, strict=True)
        roi = {
            axis: (
                min(math.floor(span.start / ratio + 1e-6), length - 1),
                min(math.ceil(span.stop / ratio - 1e-6), length),
            )
            for axis, span, ratio, length in spans
            if axis in keys.roi
        }
        keys = keys.model_copy(update={"roi": roi})
    return config.model_copy(update={"input": keys})


def resolve_settings(
    config: Config, image: Image, automatic: tuple[Range, ...] | None = None
) -> tuple[Scaling, MeanShiftConfig | None]:
    """The run's scaling and mean-shift settings. A model and earlier regions bring theirs, and all must agree.

    `automatic` takes the place of the image's automatic range.
    """
    scalings: dict[str, Scaling] = {}
    model_over = None
    settings = {} if config.meanshift is None else {"the config": config.meanshift}
    if config.regions_from:
        earlier, name = ReusedRegions.open(config), f"regions_from {config.inputs['regions_from']}"
        earlier.check_fit(config, image)
        scalings[name], settings[name] = earlier.scaling, earlier.meanshift
    if config.svm and config.svm.model:
        spec, name = _model_spec(config), f"svm.model {config.inputs['svm.model']}"
        spec.check_fit(image, str(config.input.path), name)
        if config.svm.annotations:
            log.warning("svm.model is given, so svm.annotations is not used")
        if config.svm.over not in ("pixels", spec.over):
            raise UserError(f"svm.over is {config.svm.over}, but {name} was trained over {spec.over}")
        if spec.objects and config.objects and spec.objects != config.objects:
            raise UserError(
                f"objects.scale is {config.objects.scale:g} in the config, but {spec.objects.scale:g} in {name}: "
                "they must be the same"
            )
        if spec.grow is not None and config.cells and spec.grow != config.cells.grow:
            log.warning("cells.grow is %s, but was %s when %s was trained", config.cells.grow, spec.grow, name)
        model_over = spec.over
        if spec.meanshift:
            settings[name] = spec.meanshift
        if spec.meanshift or not (settings or config.kmeans):  # over pixels, it makes its features itself
            scalings[name] = spec.scaling
    if config.features.range != "auto" or not scalings:
        is_used = settings or config.svm or (config.kmeans and config.kmeans.over not in THINGS)
        scalings["the config"] = choose_scaling(image, config.features, automatic, surveys=bool(is_used))
    if config.meanshift and config.meanshift.range_radius == "auto":
        inherited = list(settings.values())[-1].range_radius
        settings["the config"] = config.meanshift.model_copy(update={"range_radius": inherited})
    check_agreement(scalings, settings)
    config.check_layers(bool(settings), model_over)
    name, scaling = next(iter(scalings.items()))
    if config.features.space not in ("auto", scaling.space):
        raise UserError(f"features.space is {scaling.space} in {name}, but {config.features.space} in the config")
    return scaling, next(iter(settings.values()), None)


def check_agreement(scalings: dict[str, Scaling], settings: dict[str, MeanShiftConfig]) -> None:
    """Refuse settings that differ between their origins. Both dicts are keyed by the origin's name."""
    keys: dict[str, dict[str, object]] = {
        "features.space": {name: scaling.space for name, scaling in scalings.items()},
        "features.range": {name: [list(pair) for pair in scaling.ranges or ()] for name, scaling in scalings.items()},
        **{
            f"meanshift.{key}": {name: getattr(each, key) for name, each in settings.items()}
            for key in MeanShiftConfig.model_fields
        },
    }
    for key, values in keys.items():
        for (first, expected), (name, value) in zip(values.items(), list(values.items())[1:], strict=False):
            if value != expected:
                raise UserError(f"{key} is {expected} in {first}, but {value} in {name}: they must be the same")


_SUSPECT_GAIN = 2.5  # two scanners can differ by a factor of 2


def calibrated(config: Config, source: FileSource, shared: Shared = NOTHING_SHARED) -> FileSource:
    """The source, with the correction that the config asks for. An image that is trained on needs none by itself."""
    wanted = shared.reference or reference_colours(config, source)
    if wanted is None or (found := shared.colours or survey_colours(source.open())) is None:
        return source
    correction = Correction(tuple(colour_channels(source.open())[0]), found, wanted)
    if config.features.calibrate == "image" and correction.gain > _SUSPECT_GAIN:
        log.warning(
            "features.calibrate makes the stains of %s %.1f times as dense. If the image only lacks a stain, its "
            "classes will be wrong: run it with others from its scanner, and set features.calibrate to batch",
            config.input.path, correction.gain,
        )  # fmt: skip
    return source.corrected(correction)


def reference_colours(config: Config, source: FileSource) -> Colours | None:
    """The colours of the training images of `svm.model`, if the config asks to be calibrated to them."""
    if not (config.features.corrects_image and (path := config.inputs.get("svm.model"))):
        return None

    spec, image, name = _model_spec(config), source.open(), str(config.input.path)
    colours = [each.colours for each in spec.trained_on if each.colours]
    if not colours:
        raise UserError(f"features.calibrate needs colours that svm.model {path} does not record: train it again")
    channels, rgb = colour_channels(image)
    if any((len(each.low), each.density is not None) != (len(channels), rgb) for each in colours):
        spec.check_fit(image, name, f"svm.model {path}")
        raise UserError(f"features.calibrate cannot compare {name} with svm.model {path}: only one of them is RGB")
    return Colours.pooled(colours)
