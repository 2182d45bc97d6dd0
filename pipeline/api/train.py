"""The `train` command: one model from the annotations of several images."""

import dataclasses
from typing import Any

import numpy as np

from pipeline.algorithms.markers import MarkerScale
from pipeline.base.errors import UserError
from pipeline.base.redaction import without_secrets
from pipeline.base.version import __version__
from pipeline.cluster.executor import ThreadExecutor
from pipeline.config import Config, load_config
from pipeline.config.base import expand
from pipeline.config.instances import Cluster
from pipeline.config.methods import THINGS
from pipeline.config.schema import STEM
from pipeline.labels.phenotypes import sample_cells
from pipeline.methods.meanshift.settings import automatic_radius, common_radius, with_range_radius
from pipeline.methods.svm import fit
from pipeline.methods.svm.annotations import Annotations
from pipeline.methods.svm.calibration import describe_calibration, other_calibration
from pipeline.methods.svm.sample import Regions, draw_sample, sample_features
from pipeline.methods.svm.spec import FeatureSpec, ImageValues
from pipeline.results.layers import MODEL, SUMMARY
from pipeline.results.result import Result
from pipeline.results.resume import Inputs
from pipeline.results.verify import refuse_lost_shards
from pipeline.runs.inherit import calibrated, check_agreement, resolve_settings
from pipeline.runs.members import configs_of
from pipeline.runs.one import run_one
from pipeline.sources import FileSource
from pipeline.sources.channels.correction import Colours
from pipeline.sources.image import Image
from pipeline.sources.survey import survey_colours
from pipeline.sources.survey.scaling import Scaling
from pipeline.store import json_bytes
from pipeline.store.bucket import check_writable, store_at
from pipeline.store.guard import Guard
from pipeline.store.urls import location
from pipeline.tasks import NOTHING_SHARED, Shared, spanning

RECORD = "training.json"


def train(config: Config, overwrite: bool = False, measured: Result | None = None) -> dict[str, Any]:
    """Write model.npz and training.json to the output folder, and return the content of training.json.

    Images that need a label set are segmented into its folder `regions`, where a later call finds them.
    `overwrite` segments them again. For a single image, `measured` may be a result that has the set already.
    """
    svm, folder, paths = config.svm, location(config.output.path), expand(config.input.path)
    if svm is None or svm.model is not None:
        raise UserError("train needs svm.annotations, and no svm.model")
    if (
        folder.is_file()
        or (folder / SUMMARY).exists()
        or ((folder / MODEL).exists() and not (folder / RECORD).exists())
    ):
        raise UserError(f"output.path {folder} holds a run or a file that train did not write: choose another folder")
    check_writable(folder)
    configs = configs_of(
        config.model_copy(update={"output": config.output.model_copy(update={"path": str(folder / "regions")})}), None
    )
    sources = [FileSource.of(each) for each in configs]
    if len(paths) > 1 and STEM not in str(svm.annotations) and sources[0].open().info.crs is None:
        raise UserError(f"svm.annotations needs {STEM} in it, to name a file for each of the {len(paths)} images")

    for member, source in zip(configs, sources, strict=True):
        refuse_lost_shards(path for (path,) in Inputs.named_by(member).paths.values())
        guard = Guard(Inputs.of(member, source.open()).local)
        for name in (RECORD, MODEL):
            guard.check(folder / name, "choose another output.path")

    shared = _common_colours(sources) if config.features.calibrate == "image" else NOTHING_SHARED
    sources = [calibrated(member, source, shared) for member, source in zip(configs, sources, strict=True)]
    spec, executor = _common_spec(configs, sources), ThreadExecutor()
    for member, source in zip(configs[1:], sources[1:], strict=True):
        _check_calibration(member, source.open(), spec, paths[0])
        spec = dataclasses.replace(spec, trained_on=(*spec.trained_on, ImageValues.of(source.open())))
    drawn = draw_sample([Annotations(*pair) for pair in zip(configs, sources, strict=True)], svm, executor)
    features = np.empty((len(drawn.rows), spec.features))
    annotated = np.unique(drawn.rows["image"]).tolist()
    segmented = () if svm.over == "pixels" else annotated
    sets = {
        image: Regions.stored(measured or _segmented(configs[image], spec, shared, overwrite), spec.over)
        for image in segmented
    }
    if svm.over in THINGS:
        samples = [sample_cells(each.table, spec.columns, executor) for each in sets.values()]
        spec = dataclasses.replace(spec, markers=MarkerScale.of(samples))
    for image in annotated:
        rows = drawn.rows["image"] == image
        features[rows] = sample_features(drawn, image, sources[image], spec, sets.get(image), executor)
    model = fit.train(drawn, features, spec, svm, sources[0].open().info)
    record = {
        "version": __version__,
        "config": config.recorded(),
        "images": without_secrets(paths),
        "svm": model.record().model_dump(mode="json"),
    }
    try:
        (store := store_at(folder)).create()
        store.put(RECORD, json_bytes(record))
        store.put(MODEL, model.to_bytes())
    except OSError as error:
        raise UserError(f"cannot write to output.path {folder}: {error.strerror}") from error
    return record


def _check_calibration(config: Config, image: Image, spec: FeatureSpec, first: str) -> None:
    """Refuse an image in which a stored value means something else than in the first, unless the user has chosen to."""
    if config.features.calibrate == "auto" and (theirs := other_calibration(image, spec.trained_on)):
        raise UserError(
            f"{config.input.path} does not fit {first}: {describe_calibration(image, theirs)}. Train on physical "
            "values, by selecting a formula of input.derive for each band, or set features.calibrate to image or none"
        )


def _common_colours(sources: list[FileSource]) -> Shared:
    """The colours that every image is brought to. Images of other kinds than the first are refused later."""
    found = [colours for source in sources if (colours := survey_colours(source.open()))]
    if len(found) < 2 or not all(colours.is_like(found[0]) for colours in found):
        return NOTHING_SHARED
    return Shared(reference=Colours.pooled(found))


def _common_spec(configs: list[Config], sources: list[FileSource]) -> FeatureSpec:
    """The features for all images, which must be of one kind. One range spans all their automatic ranges."""
    config, names = configs[0], [str(config.input.path) for config in configs]
    scalings, settings = zip(
        *(resolve_settings(c, s.open()) for c, s in zip(configs, sources, strict=True)), strict=True
    )
    scaling, meanshift = scalings[0], settings[0]
    over_regions = config.svm and config.svm.over in ("regions", "objects")
    spec = FeatureSpec.of(config, sources[0].open(), scaling, meanshift)
    for name, source in zip(names[1:], sources[1:], strict=True):
        spec.check_fit(source.open(), name, names[0])
    keeps_regions = over_regions and config.regions_from
    if all(each.ranges for each in scalings) and not keeps_regions:
        scaling = Scaling("scaled", spanning([each.ranges for each in scalings]))
    else:
        check_agreement(
            dict(zip(names, scalings, strict=True)), dict(zip(names, settings, strict=True)) if keeps_regions else {}
        )
    if over_regions and meanshift.range_radius == "auto":
        radius = common_radius([automatic_radius(source.open(), scaling) for source in sources])
        meanshift = with_range_radius(meanshift, sources[0].open(), scaling, radius)
    if (scaling, meanshift) == (scalings[0], settings[0]):
        return spec
    return FeatureSpec.of(config, sources[0].open(), scaling, meanshift)


def _segmented(config: Config, spec: FeatureSpec, shared: Shared, overwrite: bool) -> Result:
    """Make the label set that a model runs over, with only the sections that it needs."""
    if config.regions_from and spec.over == "regions":
        return Result(config.inputs["regions_from"])
    unused = {"svm", "positive", "zones", *(() if spec.over == "cells" else ("cells",))}
    if spec.over not in THINGS:
        unused |= {"kmeans", "instances", *(() if spec.objects else ("objects",))}
    elif not any(isinstance(each, Cluster) for each in config.foregrounds.values()):
        unused |= {"kmeans", "meanshift", "objects", "regions_from"}
    sections = {name: section for name, section in config.resolved().items() if name not in unused}
    keys: list[tuple[str, Any]] = [("features.range", spec.scaling.ranges or "auto"), ("features.calibrate", None)]
    keys += [("meanshift.range_radius", spec.meanshift.range_radius)] if config.meanshift and spec.meanshift else []
    return run_one(load_config(sections, keys), overwrite, Guard({}), shared)
