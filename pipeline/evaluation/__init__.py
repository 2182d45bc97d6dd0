"""Score a layer of a result, or of a batch, against independent truth: points, shapes or a label image.

`truth` lays the truth over the layer and counts where they meet. `classes` and `instances` turn those counts into
scores, and `areas` corrects each class's area for the errors in a sample of points.
"""

import os
from collections.abc import Sequence
from typing import Any

from pipeline.base.errors import UserError
from pipeline.base.redaction import logger_for
from pipeline.config.schema import STEM, TIME
from pipeline.evaluation import classes, instances
from pipeline.evaluation.truth import config_of
from pipeline.results.layers import CLASSES, Layer
from pipeline.results.result import Result
from pipeline.results.verify import refuse_lost_shards
from pipeline.sources.paths import is_remote
from pipeline.store.urls import in_bucket, location

log = logger_for(__name__)

Scores = dict[str, Any]  # as `evaluate --json` prints them


def evaluate(
    results: Sequence[Result],
    truth: str,
    layer_name: str | None = None,
    class_field: str | None = None,
    within: str | None = None,
    is_batch: bool = False,
) -> Scores:
    """Pool the counts of some results, and score them. A batch also has each result's own scores, under `inputs`.

    `truth` and `within` may hold `{stem}` and `{time}`.
    """
    layer = _layer_of(results[0], layer_name)
    if layer.is_label_set and class_field:
        raise UserError(f"--class-field is for --layer classes, but the layer is {layer.name}")
    if within and not layer.is_label_set:
        raise UserError(f"--within is for instances and cells: {layer.name} are scored only where the truth has one")
    is_shared = len(results) > 1 and STEM not in truth and TIME not in truth
    if STEM not in truth:
        _check_can_share(results, truth)
    paths = _truth_of_each(results, truth)
    refuse_lost_shards(paths.values())
    if layer.is_label_set:
        matches = {
            result.path.name: instances.match(result, layer, path, within and config_of(result).filled_in(within))
            for result, path in paths.items()
        }
        scores = instances.score(list(matches.values()))
        if not scores["true"]:
            log.warning("%s marks no %s on the unmasked pixels", truth, layer.noun)
        inputs = {name: instances.score([each]) for name, each in matches.items()}
    else:
        counts = {result.path.name: classes.count(result, layer, path, class_field) for result, path in paths.items()}
        classes.check(list(counts.values()), truth, is_shared)
        scores = classes.score(list(counts.values()), is_shared)
        inputs = {name: classes.score([each], True) for name, each in counts.items() if each.confusion}
    return {"layer": layer.name} | scores | ({"inputs": inputs} if is_batch else {})


def _layer_of(result: Result, name: str | None) -> Layer:
    """Look up a layer. With no name, take the classes, or else the first set of things."""
    if name is None:
        layers = result.record.layers
        usual = [each.name for each in layers if each == CLASSES] + [each.name for each in layers if each.is_counted]
        if not usual:
            raise UserError(
                f"{result.path} has no classes or instances: give --layer one of {', '.join(result.layers)}"
            )
        name = usual[0]
        if len(usual) > 1:
            log.info("scoring the %s; --layer takes %s", name, " or ".join(usual[1:]))
    if (layer := result.described(name)).kind == "image":
        raise UserError(f"--layer {name} holds no labels")
    return layer


def _check_can_share(results: Sequence[Result], truth: str) -> None:
    """Refuse one file of truth for several images, unless a map says which part belongs to which."""
    images = {str(result.record.config["input"]["path"]) for result in results}
    if len(images) > 1 and not all(result.record.image.crs for result in results):
        raise UserError(
            f"{truth} cannot be the truth for each of {len(images)} images: put {STEM} in its name, such as "
            f"'truth/{STEM}.geojson', or name one result, such as {results[0].path}"
        )


def _truth_of_each(results: Sequence[Result], truth: str) -> dict[Result, str]:
    """Fill in the truth's path for each result. Those whose file does not exist are left out."""
    paths = {}
    for result in results:
        config = config_of(result)
        path = config.filled_in(truth)
        is_on_web = is_remote(path) and not in_bucket(path)  # its reader says if it is not there
        if not (is_on_web or location(path.removeprefix("file://")).exists()):
            continue
        paths[result] = path
        trained_on = config.inputs.get("svm.annotations")
        if trained_on and os.path.realpath(trained_on) == os.path.realpath(path):
            log.warning("the model was trained on %s, so these scores flatter it: use truth that it has not seen", path)
    if not paths:
        raise UserError(f"{config_of(results[0]).filled_in(truth)} does not exist")
    if lacking := [result.path.name for result in results if result not in paths]:
        log.warning("these inputs have no file %s, and are left out: %s", truth, ", ".join(lacking))
    return paths
