"""Give regions their clusters and classes: as columns of the table, and as look-up tables that paint the layers."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.backends import get_backend
from pipeline.base.geometry import Box
from pipeline.config.learning import KMeansConfig
from pipeline.learning.model import Model, region_features
from pipeline.results.layers import CLASSES, CLUSTERS, REGIONS
from pipeline.results.omezarr import ReadBox
from pipeline.results.record import KMeansRecord, SvmRecord
from pipeline.results.result import MODEL
from pipeline.results.table import names_column, read_part, write_columns
from pipeline.stages.kmeans import cluster_regions
from pipeline.stages.kmeans.points import cluster_dtype, clusters_of
from pipeline.stages.layers import NumberedLayer, OpenReader, paint
from pipeline.stages.runner import StageRunner, TaskContext


def assign(
    runner: StageRunner, regions: NumberedLayer, kmeans: KMeansConfig | None, model: Model | None
) -> tuple[KMeansRecord | None, SvmRecord | None]:
    """Run k-means and the SVM over regions, where they are given. A table of another result is copied in any case."""
    context, parts = runner.context, regions.stored.parts
    clusters = cluster_regions(runner, kmeans, parts, regions.count) if kmeans else None
    if kmeans or model or regions.stored.folder != context.folder:
        runner.complete("assign", partial(_assign, parts=parts, clusters=bool(kmeans), classes=bool(model)), len(parts))
        runner.complete("gather", partial(_gather, parts=len(parts)), 1)
    read = partial(_read_assigned, open_labels=regions.open_labels)
    if kmeans:
        paint(runner, CLUSTERS, cluster_dtype(kmeans.clusters).name, partial(read, column=CLUSTERS.noun))
    if model is None:
        return clusters, None
    paint(runner, CLASSES, model.values.dtype.name, partial(read, column=CLASSES.noun))
    return clusters, model.with_areas(context.plan.image, context.scratch.open("gather")["areas"])


def _read_assigned(context: TaskContext, block: Box, open_labels: OpenReader, column: str) -> ReadBox:
    """A reader of the `cluster` or `class` of each pixel's region within a block."""
    table, labels = context.scratch.open("gather").map(column), open_labels(context, block)
    return lambda box: table[labels(box)]


def _assign(context: TaskContext, index: int, parts: list[Path], clusters: bool, classes: bool) -> None:
    table: dict[str, Any] = read_part(parts[index])
    found = {"cluster": clusters_of(context, index)} if clusters else {}
    table |= found
    if classes:
        model, backend = Model.load(context.folder / MODEL), get_backend(context.device)
        features = region_features(table, model.spec.columns)
        with backend.stream():
            winners = backend.predict(backend.to_device(features), model.weights, np.dtype(model.spec.precision))
        found["class"] = model.values[winners]
        found["areas"] = np.bincount(winners, table["size"], len(model.values)).astype(np.int64)
        table |= {"class": found["class"], "class_name": names_column(model.classes, winners)}
    write_columns(REGIONS.table_path(context.folder) / parts[index].name, table)
    context.scratch.write("assign", index, found)


def _gather(context: TaskContext, _: int, parts: int) -> None:
    """A task: join the parts' clusters and classes into look-up tables by label. Item 0 is for masked pixels."""
    stored = [context.scratch.open("assign", index) for index in range(parts)]
    arrays = {
        name: np.pad(np.concatenate([part[name] for part in stored]), (1, 0))
        for name in ("cluster", "class")
        if name in stored[0]
    }
    if "class" in arrays:
        arrays["areas"] = np.sum([part["areas"] for part in stored], axis=0)
    context.scratch.write("gather", 0, arrays)
