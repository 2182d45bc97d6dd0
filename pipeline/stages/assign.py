"""Give regions their clusters and classes: as columns of the table, and as look-up tables that paint the layers."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.backends import get_backend
from pipeline.geometry import Box
from pipeline.learning.model import Model
from pipeline.learning.segmentation import Segmentation, describe_regions
from pipeline.results.omezarr import ReadBox, reader_of
from pipeline.results.result import MODEL, TABLE
from pipeline.results.table import names_column, read_part, write_columns
from pipeline.stages.job import Job, Run
from pipeline.stages.kmeans import clusters_of
from pipeline.stages.layers import OpenReader


def assign(run: Run, parts: list[Path], clusters: bool, classes: bool) -> None:
    """Write the result's table from the given parts, which may be its own."""
    run.complete("assign", partial(_assign, parts=parts, clusters=clusters, classes=classes), len(parts))
    run.complete("gather", partial(_gather, parts=len(parts)), 1)


def class_areas(job: Job) -> np.ndarray:
    return job.scratch.open("gather")["areas"]


def read_earlier(job: Job, block: Box, regions: Segmentation) -> ReadBox:
    """A reader of the labels of `regions_from` within a block."""
    return reader_of(regions.read(block)[None], block)


def read_assigned(job: Job, block: Box, open_labels: OpenReader, column: str) -> ReadBox:
    """A reader of the `cluster` or `class` of each pixel's region within a block."""
    table, labels = job.scratch.open("gather").map(column), open_labels(job, block)
    return lambda box: table[labels(box)]


def _assign(job: Job, index: int, parts: list[Path], clusters: bool, classes: bool) -> None:
    table: dict[str, Any] = read_part(parts[index])
    found = {"cluster": clusters_of(job, index)} if clusters else {}
    table |= found
    if classes:
        model, backend = Model.load(job.folder / MODEL), get_backend(job.device)
        features = describe_regions(table, model.training.columns)
        with backend.turn():
            winners = backend.predict(backend.to_device(features), model.machine, np.dtype(model.training.precision))
        found["class"] = model.values[winners]
        found["areas"] = np.bincount(winners, table["size"], len(model.values)).astype(np.int64)
        table |= {"class": found["class"], "class_name": names_column(model.classes, winners)}
    write_columns(job.folder / TABLE / parts[index].name, table)
    job.scratch.write("assign", index, found)


def _gather(job: Job, _: int, parts: int) -> None:
    """A look-up table starts with the 0 of masked pixels."""
    stored = [job.scratch.open("assign", index) for index in range(parts)]
    arrays = {
        name: np.pad(np.concatenate([part[name] for part in stored]), (1, 0))
        for name in ("cluster", "class")
        if name in stored[0]
    }
    if "class" in arrays:
        arrays["areas"] = np.sum([part["areas"] for part in stored], axis=0)
    job.scratch.write("gather", 0, arrays)
