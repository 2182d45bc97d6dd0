"""Give regions or objects their clusters and classes: as columns of their table, and as layers."""

import itertools
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.backends import get_backend
from pipeline.base.errors import UserError
from pipeline.results.layers import CLASSES, CLUSTERS, Layer
from pipeline.results.manifest import OutputWriter, StoredFile
from pipeline.results.record import KMeansRecord, SvmRecord
from pipeline.results.table import names_column, read_part, write_part
from pipeline.results.tally import Tally
from pipeline.stages.kmeans import tally_of
from pipeline.stages.kmeans.points import cluster_dtype, clusters_of
from pipeline.stages.layers import NumberedLayer, paint_chunks
from pipeline.stages.lookup import Lookup, by_label, read_relabelled
from pipeline.stages.runner import StageRunner, TaskContext

if TYPE_CHECKING:
    from pipeline.stages.svm import StoredModel


def assign(
    runner: StageRunner, numbered: NumberedLayer, clusters: KMeansRecord | None, model: "StoredModel | None"
) -> SvmRecord | None:
    """Apply the centres and the SVM to a layer's rows, where they are given, and write its final table."""
    stored, parts = numbered.stored, numbered.stored.parts
    task = partial(_assign, layer=stored.layer, parts=parts, clusters=bool(clusters), model=model)
    assigned = runner.complete("assign", task, len(parts), key=_key(stored.layer)).facts
    with runner.timed("gather"):
        firsts = np.cumsum([1, *(facts["rows"] for facts in assigned)])
        areas = np.sum([facts["areas"] for facts in assigned], axis=0)
    if Tally.total(facts["tally"] for facts in assigned) != numbered.tally:
        raise UserError(
            f"{stored.layer.path(stored.folder)} does not agree with its table: a file of one is missing or damaged"
        )

    def paint(runner: StageRunner, layer: Layer, dtype: np.dtype, expected: Tally) -> None:
        lookup = Lookup(_key(stored.layer), layer.noun, dtype.name, firsts)
        read = partial(read_relabelled, open_chunks=numbered.open_chunks, relabel=lookup.take, dtype=dtype.name)
        paint_chunks(runner, layer, dtype.name, read, expected)

    def paint_clusters(runner: StageRunner) -> None:
        if clusters:
            paint(runner, CLUSTERS, cluster_dtype(len(clusters.centers)), tally_of(clusters))

    if not model:
        paint_clusters(runner)
        return None
    loaded = model.load()
    with runner.beside(paint_clusters):
        paint(runner, CLASSES, loaded.values.dtype, Tally.of(loaded.values, areas))
    return loaded.with_areas(runner.context.plan.image, areas)


def _key(layer: Layer) -> str:
    return f"{layer.name}.assign"


def _assign(
    context: TaskContext, index: int, layer: Layer, parts: list[StoredFile], clusters: bool, model: "StoredModel | None"
) -> None:
    """A task: one part of the table, with its new columns."""
    table: dict[str, Any] = read_part(parts[index])
    channels = context.plan.image.channels + len(context.plan.image.measured)
    for c in itertools.takewhile(lambda c: f"mean_{c}" in table, itertools.count(channels)):
        del table[f"mean_{c}"], table[f"std_{c}"]  # `regions_from` measured more than this run does
    found, areas = {CLUSTERS.noun: clusters_of(context, index)} if clusters else {}, []
    table |= found
    if model:
        from pipeline.learning.spec import region_features  # only a run with an SVM loads it

        loaded, backend = model.load(), get_backend(context.device)
        features, precision = region_features(table, loaded.spec.columns), np.dtype(loaded.spec.precision)
        with backend.stream():
            winners = backend.predict(backend.to_device(features), loaded.weights, precision)
        found[CLASSES.noun] = loaded.values[winners]
        areas = np.bincount(winners, table["size"], len(loaded.values)).astype(np.int64).tolist()
        table |= found | {"class_name": names_column(loaded.classes, winners)}
    outputs, labels = OutputWriter(context.folder), table["label"]
    write_part(outputs, layer.table_path(context.folder) / parts[index].path.name, table)
    arrays = {name: by_label(int(labels[0]) if len(labels) else 1, values) for name, values in found.items()}
    facts: dict[str, Any] = {"rows": len(labels), "areas": areas, "tally": Tally.of(labels, table["size"])}
    context.scratch.write(_key(layer), index, arrays, files=outputs.written, **facts)
