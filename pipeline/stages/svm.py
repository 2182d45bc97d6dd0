"""The SVM: the run's model.npz, and over pixels the classes of each chunk."""

import math
import shutil
from collections.abc import Callable
from functools import partial

import numpy as np

from pipeline.algorithms.features import Pixels
from pipeline.backends import get_backend
from pipeline.base.files import atomic_path
from pipeline.base.geometry import Box, Grid, Vec, ceil_div, vec
from pipeline.base.limits import MIN_CHUNK
from pipeline.config import Config
from pipeline.learning.model import FeatureSpec, Model
from pipeline.results.layers import CLASSES
from pipeline.results.omezarr import ReadBox
from pipeline.results.record import SvmRecord
from pipeline.results.result import MODEL
from pipeline.results.segmentation import Segmentation
from pipeline.stages.layers import assembler, paint
from pipeline.stages.runner import StageRunner, TaskContext

_BLOCK_BYTES = {False: 2**25, True: 2**29}  # of the features that are made at once, by whether the device is a GPU


def begin_model(runner: StageRunner, config: Config) -> Callable[[Segmentation | None], Model]:
    """Read the annotations, so that a fault in them shows before mean shift runs.

    The function that is returned takes the run's regions, if it has any, and leaves model.npz in the result.
    """
    context, svm, path = runner.context, config.svm, runner.context.folder / MODEL
    assert svm is not None
    if svm.model and not path.exists():
        with atomic_path(path) as copy:
            shutil.copyfile(config.inputs["svm.model"], copy)
    if path.exists():
        return lambda _: Model.load(path)
    from pipeline.learning import fit, sample
    from pipeline.learning.annotations import Annotations

    source = context.source
    with runner.timed("train"):
        drawn = sample.draw_sample([Annotations(config, source)], svm, runner.executor)

    def finish(regions: Segmentation | None) -> Model:
        with runner.timed("train"):
            spec = FeatureSpec.of(svm, source.open(), context.plan.scaling, context.plan.meanshift)
            features = sample.sample_features(drawn.rows["pixel"], source, spec, regions, runner.executor)
            fit.train(drawn, features, spec, svm).save(path)
        return Model.load(path)

    return finish


def classify_pixels(runner: StageRunner, model: Model) -> SvmRecord:
    """Classify each chunk, and write the classes layer."""
    context, chunks, dtype = runner.context, runner.context.plan.chunks, model.values.dtype.name
    runner.note_reused(runner.complete("classify", _classify, len(chunks), lambda index: chunks.box(index).size))
    paint(runner, CLASSES, dtype, partial(_read_classes, dtype=dtype))
    areas = np.sum([context.scratch.open("classify", index)["areas"] for index in range(len(chunks))], axis=0)
    return model.with_areas(context.plan.image, areas)


def _read_classes(context: TaskContext, block: Box, dtype: str) -> ReadBox:
    """A reader of the pixels' classes within a block."""
    chunks = context.plan.chunks
    pieces = ((chunks.box(i), context.scratch.open("classify", i)["classes"][None]) for i in chunks.overlapping(block))
    return assembler(block, 1, dtype, pieces)


def _classify(context: TaskContext, index: int) -> None:
    model, backend, core = (
        Model.load(context.folder / MODEL),
        get_backend(context.device),
        context.plan.chunks.box(index),
    )
    spec, whole = model.spec, Box.of(context.plan.image.shape)
    assert spec.statistics and spec.pixels
    held = core.grow(spec.statistics.halo) & whole
    pixels = context.source.open().read(held)
    classes, areas = np.zeros(core.shape, model.values.dtype), np.zeros(len(model.values), np.int64)
    blocks = Grid(core.shape, _block(core.shape, spec, backend.device.memory is not None))
    for number in range(len(blocks)):
        block = blocks.box(number).shift(core.start)
        valid = True if pixels.valid is None else pixels.valid[block.within(held).slices]
        if not np.any(valid):
            continue
        window = block.grow(spec.statistics.halo) & whole
        part = window.within(held).slices
        values = np.ascontiguousarray(pixels.values[part])
        near = Pixels(values, None if pixels.valid is None else np.ascontiguousarray(pixels.valid[part]))
        with backend.stream():
            points = backend.pixel_features(backend.features(near, spec.pixels), block.within(window), spec.statistics)
            winners = backend.predict(points, model.weights, np.dtype(spec.precision)).reshape(block.shape)
        found = classes[block.within(core).slices] = model.values.take(winners) * valid
        areas += [np.count_nonzero(found == value) for value in model.values]
    context.scratch.write("classify", index, {"classes": classes, "areas": areas}, ["classes"])


def _block(shape: Vec, spec: FeatureSpec, on_gpu: bool) -> Vec:
    """A part of a chunk whose features fit: as they are and standardized, with the integers that they come from."""
    pixel_bytes = 12 * spec.features + 8 * spec.channels + 48
    while math.prod(shape) * pixel_bytes > _BLOCK_BYTES[on_gpu] and max(shape) > MIN_CHUNK:
        longest = shape.index(max(shape))
        shape = vec(ceil_div(side, 2) if axis == longest else side for axis, side in enumerate(shape))
    return shape
