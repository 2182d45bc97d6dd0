"""The SVM: the run's model.npz, and over pixels the classes of each chunk."""

import math
import shutil
from collections.abc import Callable
from typing import Any

import numpy as np

from pipeline.algorithms.features import Pixels
from pipeline.backends import get_backend
from pipeline.config import Config
from pipeline.files import atomic_path
from pipeline.geometry import Box, Grid, Vec, ceil_div, vec
from pipeline.learning.model import Model, Training
from pipeline.limits import MIN_CHUNK
from pipeline.results.omezarr import ReadBox
from pipeline.results.result import MODEL
from pipeline.stages.job import Job, Run
from pipeline.stages.layers import assembler

_BLOCK_BYTES = {False: 2**25, True: 2**29}  # of the features that are made at once, by whether the device is a GPU


def begin_model(run: Run, config: Config) -> Callable[[Any], Model]:
    """Read the annotations, so that a fault in them shows before mean shift runs.

    The function that is returned takes the run's regions, if it has any, and leaves model.npz in the result.
    """
    job, svm, path = run.job, config.svm, run.job.folder / MODEL
    assert svm is not None
    if svm.model and not path.exists():
        with atomic_path(path) as partial:
            shutil.copyfile(config.inputs["svm.model"], partial)
    if path.exists():
        return lambda _: Model.load(path)
    from pipeline.learning import fit, sample
    from pipeline.learning.annotations import Annotations

    source: Any = job.source
    with run.timed("train"):
        picks = sample.pick([Annotations(config, source)], svm, run.executor)

    def finish(regions: Any) -> Model:
        with run.timed("train"):
            training = Training.of(svm, source.open(), job.plan.scaling, job.plan.meanshift)
            features = sample.describe(picks.rows["pixel"], source, training, regions, run.executor)
            fit.train(picks, features, training, svm).save(path)
        return Model.load(path)

    return finish


def classify_pixels(run: Run) -> tuple[np.ndarray, int]:
    """Returns each class's pixels, and how many chunks an interrupted run had finished."""
    chunks = run.job.plan.chunks
    reused = run.complete("classify", _classify, len(chunks), lambda index: chunks.box(index).size)
    return np.sum([run.job.scratch.open("classify", index)["areas"] for index in range(len(chunks))], axis=0), reused


def read_classes(job: Job, block: Box, dtype: str) -> ReadBox:
    """A reader of the pixels' classes within a block."""
    chunks = job.plan.chunks
    pieces = ((chunks.box(i), job.scratch.open("classify", i)["classes"][None]) for i in chunks.overlapping(block))
    return assembler(block, 1, dtype, pieces)


def _classify(job: Job, index: int) -> None:
    model, backend, core = Model.load(job.folder / MODEL), get_backend(job.device), job.plan.chunks.box(index)
    training, whole = model.training, Box.of(job.plan.image.shape)
    assert training.context and training.pixels
    held = core.grow(training.context.halo) & whole
    pixels = job.source.open().read(held)
    classes, areas = np.zeros(core.shape, model.values.dtype), np.zeros(len(model.values), np.int64)
    blocks = Grid(core.shape, _block(core.shape, training, backend.device.memory is not None))
    for number in range(len(blocks)):
        block = blocks.box(number).shift(core.start)
        valid = True if pixels.valid is None else pixels.valid[block.within(held).slices]
        if not np.any(valid):
            continue
        window = block.grow(training.context.halo) & whole
        part = window.within(held).slices
        values = np.ascontiguousarray(pixels.values[part])
        near = Pixels(values, None if pixels.valid is None else np.ascontiguousarray(pixels.valid[part]))
        with backend.turn():
            points = backend.describe(backend.features(near, training.pixels), block.within(window), training.context)
            winners = backend.predict(points, model.machine, np.dtype(training.precision)).reshape(block.shape)
        found = classes[block.within(core).slices] = model.values.take(winners) * valid
        areas += [np.count_nonzero(found == value) for value in model.values]
    job.scratch.write("classify", index, {"classes": classes, "areas": areas}, ["classes"])


def _block(shape: Vec, training: Training, on_gpu: bool) -> Vec:
    """A part of a chunk whose features fit: as they are and standardized, with the integers that they come from."""
    pixel_bytes = 12 * training.features + 8 * training.channels + 48
    while math.prod(shape) * pixel_bytes > _BLOCK_BYTES[on_gpu] and max(shape) > MIN_CHUNK:
        longest = shape.index(max(shape))
        shape = vec(ceil_div(side, 2) if axis == longest else side for axis, side in enumerate(shape))
    return shape
