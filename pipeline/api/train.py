"""The `train` command: one model from the annotations of several images."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.api.batch import configs_of
from pipeline.api.run import run
from pipeline.base.errors import UserError
from pipeline.base.files import write_json
from pipeline.base.guard import Guard
from pipeline.base.version import __version__
from pipeline.cluster.executor import ThreadExecutor
from pipeline.config import Config, load_config
from pipeline.config.base import expand
from pipeline.config.learning import SvmConfig
from pipeline.config.schema import STEM
from pipeline.learning import fit
from pipeline.learning.annotations import Annotations
from pipeline.learning.model import FeatureSpec
from pipeline.learning.sample import draw_sample, sample_features
from pipeline.learning.values import ImageValues, warn_of_other_calibration
from pipeline.plan.inherit import check_agreement, resolve_settings
from pipeline.results.inputs import Inputs
from pipeline.results.layers import LAYERS, MODEL, SUMMARY
from pipeline.results.segmentation import Segmentation
from pipeline.sources import FileSource
from pipeline.sources.scaling import Scaling

RECORD = "training.json"


def train(config: Config, overwrite: bool = False) -> dict[str, Any]:
    """Write model.npz and training.json to the output folder, and return the content of training.json.

    Images that need regions or objects are segmented into its folder `regions`, where a later call finds them.
    `overwrite` segments them again.
    """
    svm, folder, paths = config.svm, Path(config.output.path), expand(config.input.path)
    if svm is None or svm.model is not None:
        raise UserError("train needs svm.annotations, and no svm.model")
    if (
        folder.is_file()
        or (folder / SUMMARY).exists()
        or ((folder / MODEL).exists() and not (folder / RECORD).exists())
    ):
        raise UserError(f"output.path {folder} holds a run or a file that train did not write: choose another folder")
    configs = configs_of(
        config.model_copy(update={"output": config.output.model_copy(update={"path": str(folder / "regions")})}), None
    )
    sources = [FileSource.of(each) for each in configs]
    if len(paths) > 1 and STEM not in str(svm.annotations) and sources[0].open().info.crs is None:
        raise UserError(f"svm.annotations needs {STEM} in it, to name a file for each of the {len(paths)} images")

    for member, source in zip(configs, sources, strict=True):
        guard = Guard(Inputs.of(member, source.open()).local)
        for name in (RECORD, MODEL):
            guard.check(folder / name, "choose another output.path")

    spec, executor = _common_spec(svm, configs, sources), ThreadExecutor()
    for member, source in zip(configs[1:], sources[1:], strict=True):
        values = ImageValues.of(source.open())
        warn_of_other_calibration(values, spec.trained_on, str(member.input.path), paths[0])
        spec = dataclasses.replace(spec, trained_on=(*spec.trained_on, values))
    drawn = draw_sample([Annotations(*pair) for pair in zip(configs, sources, strict=True)], svm, executor)
    features = np.empty((len(drawn.rows), spec.features))
    for image in np.unique(drawn.rows["image"]):
        regions = None if svm.over == "pixels" else _regions(configs[image], spec, overwrite)
        rows = drawn.rows["image"] == image
        features[rows] = sample_features(drawn.rows["pixel"][rows], sources[image], spec, regions, executor)
    model = fit.train(drawn, features, spec, svm)
    record = {
        "version": __version__,
        "config": config.resolved(),
        "images": paths,
        "svm": model.record().model_dump(mode="json"),
    }
    try:
        write_json(folder / RECORD, record)
        model.save(folder / MODEL)
    except OSError as error:
        raise UserError(f"cannot write to output.path {folder}: {error.strerror}") from error
    return record


def _common_spec(svm: SvmConfig, configs: list[Config], sources: list[FileSource]) -> FeatureSpec:
    """The features for all images, which must be of one kind. One range spans all their automatic ranges."""
    names = [str(config.input.path) for config in configs]
    scalings, settings = zip(
        *(resolve_settings(c, s.open()) for c, s in zip(configs, sources, strict=True)), strict=True
    )
    first = FeatureSpec.of(svm, sources[0].open(), scalings[0], settings[0], configs[0].objects)
    for name, source in zip(names[1:], sources[1:], strict=True):
        first.check_fit(source.open().info, name, names[0])
    keeps_regions = svm.over != "pixels" and configs[0].regions_from
    if all(scaling.ranges for scaling in scalings) and not keeps_regions:
        ranges = np.array([scaling.ranges for scaling in scalings])
        spanning = tuple(zip(ranges[..., 0].min(axis=0).tolist(), ranges[..., 1].max(axis=0).tolist(), strict=True))
        return FeatureSpec.of(svm, sources[0].open(), Scaling("scaled", spanning), settings[0], configs[0].objects)
    check_agreement(
        dict(zip(names, scalings, strict=True)), dict(zip(names, settings, strict=True)) if keeps_regions else {}
    )
    return first


def _regions(config: Config, spec: FeatureSpec, overwrite: bool) -> Segmentation:
    if config.regions_from and not spec.objects:
        return Segmentation(Path(config.inputs["regions_from"]))
    unused = ("kmeans", "svm", "instances", *(() if spec.objects else ("objects",)))
    sections = {name: section for name, section in config.resolved().items() if name not in unused}
    result = run(load_config(sections, [("features.range", spec.scaling.ranges or "auto")]), overwrite)
    return Segmentation(result.path, LAYERS[spec.over])
