"""k-means, from points to centres, and over pixels on to the clusters layer.

The points come in parts, of one of three kinds:

- pixels of up to three bytes: `colours` counts each batch of chunks, and `points` adds the counts into one part
- other pixels: each chunk is a part, and every pass reads it
- regions: `points` makes a part of each part of the table

Points that are few enough stay on one worker's device through all passes. Otherwise each pass is a task for each batch
of parts. Either way the centres go to scratch after every pass.
"""

import functools
import itertools
import logging
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.algorithms import colours, kmeans
from pipeline.algorithms.features import Pixels
from pipeline.algorithms.fixed_point import STEPS, FixedPoint
from pipeline.algorithms.kmeans import Fold, Points
from pipeline.algorithms.sampling import raster_indices
from pipeline.backends import get_backend
from pipeline.backends.base import Backend
from pipeline.config.learning import KMeansConfig
from pipeline.geometry import Box, ceil_div
from pipeline.progress import Progress
from pipeline.results.omezarr import ReadBox
from pipeline.stages.job import Job, Run
from pipeline.stages.layers import assembler

log = logging.getLogger(__name__)

_RESIDENT = 2**22  # features that one thread takes through all passes, if they are in several parts
_RESIDENT_ON_GPU = 32  # times as many, where they take at most a quarter of its memory
_LEAST_BATCH = 2**22  # pixels in a batch of chunks
_MOST_BATCHES = 512

# It reads a part, and gives the function that puts it on the device, which is called within a turn.
ReadPart = Callable[[Job, Backend, int], Callable[[], Points]]


def cluster_pixels(run: Run, config: KMeansConfig) -> tuple[dict[str, Any], int]:
    """Returns the `kmeans` entry of run.json, and how many chunks an interrupted run had finished with."""
    chunks, finished = run.job.plan.chunks, not run.job.scratch.unfinished("centres", 1)
    batches = _batches(len(chunks), ceil_div(_LEAST_BATCH, math.prod(chunks.cell)))
    if not _by_colour(run.job):
        resident = len(chunks) == 1 or _few_enough(run, math.prod(chunks.shape))
        return _cluster(run, config, _read_chunk, len(chunks), None if resident else batches), finished * len(chunks)
    reused = len(chunks) - sum(len(batches[index]) for index in run.job.scratch.unfinished("colours", len(batches)))
    pixels = partial(_pixels_of, run.job, batches)
    run.complete("colours", partial(_count_colours, batches=batches), len(batches), pixels)
    run.complete("points", partial(_add_colours, batches=len(batches)), 1)
    found = _cluster(run, config, _read_stored, 1, None)
    run.complete("look-up", _make_look_up, 1)
    return found, reused


def cluster_regions(run: Run, config: KMeansConfig, parts: list[Path], regions: int) -> dict[str, Any]:
    run.complete("points", partial(_store_modes, parts=parts), len(parts))
    resident = len(parts) == 1 or _few_enough(run, regions)
    return _cluster(run, config, _read_stored, len(parts), None if resident else _batches(len(parts), 1))


def cluster_dtype(clusters: int) -> np.dtype:
    return np.min_scalar_type(clusters)


def clusters_of(job: Job, part: int) -> np.ndarray:
    """The cluster, from 1, of each point in a stored part."""
    backend, centres = get_backend(job.device), job.scratch.open("centres")["centres"]
    load = _read_stored(job, backend, part)
    with backend.turn():
        return _label(backend, load().features, centres)


def read_clusters(job: Job, block: Box) -> ReadBox:
    """A reader of the pixels' clusters within a block."""
    image, chunks, backend = job.source.open(), job.plan.chunks, get_backend(job.device)
    centres = job.scratch.open("centres")["centres"]
    table = job.scratch.open("look-up").map("clusters") if _by_colour(job) else None

    def label(box: Box) -> np.ndarray:
        if table is not None:
            return colours.look_up(image.read(box), table)
        pixels = image.read(box, backend.host_array)
        with backend.turn():
            labels = _label(backend, _features(job, backend, pixels), centres).reshape(box.shape)
        return labels if pixels.valid is None else labels * pixels.valid

    boxes = (chunks.box(index) & block for index in chunks.overlapping(block))
    return assembler(block, 1, cluster_dtype(len(centres)).name, ((box, label(box)[None]) for box in boxes))


def _fixed_point(job: Job) -> FixedPoint:
    assert job.plan.kmeans is not None
    return job.plan.kmeans


def _by_colour(job: Job) -> bool:
    return colours.fits(job.plan.image.channels, job.plan.image.dtype)


def _features(job: Job, backend: Backend, pixels: Pixels) -> Any:
    return backend.features(pixels, _fixed_point(job).pixels).values


def _label(backend: Backend, features: Any, centres: np.ndarray) -> np.ndarray:
    return backend.to_host(backend.nearest(features, centres, planar=True)[0]).astype(cluster_dtype(len(centres))) + 1


def _few_enough(run: Run, points: int) -> bool:
    memory, features = run.executor.hardware(run.job.device).device.memory, points * run.job.plan.image.channels
    return features <= (min(_RESIDENT * _RESIDENT_ON_GPU, memory // 48) if memory else _RESIDENT)


def _batches(count: int, least: int) -> list[range]:
    size = max(least, ceil_div(count, _MOST_BATCHES))
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def _pixels_of(job: Job, batches: list[range], index: int) -> int:
    return sum(job.plan.chunks.box(chunk).size for chunk in batches[index])


def _count_colours(job: Job, index: int, batches: list[range]) -> None:
    image, histogram = job.source.open(), np.zeros(colours.CODES, np.int64)
    for chunk in batches[index]:
        colours.count(image.read(job.plan.chunks.box(chunk)), histogram)
    codes = np.flatnonzero(histogram != 0)
    job.scratch.write("colours", index, {"codes": codes.astype(np.uint32), "counts": histogram[codes]}, ["counts"])


def _add_colours(job: Job, _: int, batches: int) -> None:
    image, histogram = job.plan.image, np.zeros(colours.CODES, np.int64)
    for index in range(batches):
        stored = job.scratch.open("colours", index)
        histogram[stored["codes"]] += stored["counts"]
    codes, backend = np.flatnonzero(histogram != 0), get_backend(job.device)
    with backend.turn():
        features = backend.to_host(_features(job, backend, colours.decode(codes, image.channels, image.dtype)))
    job.scratch.write("points", 0, {"features": features[:, 0, 0], "weights": histogram[codes], "numbers": codes})


def _make_look_up(job: Job, _: int) -> None:
    clusters = clusters_of(job, 0)
    table = np.zeros(colours.CODES, clusters.dtype)
    table[job.scratch.open("points")["numbers"]] = clusters
    job.scratch.write("look-up", 0, {"clusters": table})


def _store_modes(job: Job, index: int, parts: list[Path]) -> None:
    from pipeline.results.table import read_part

    fixed, modes = _fixed_point(job), [f"mode_{c}" for c in range(job.plan.image.channels)]
    table = read_part(parts[index], ["label", "size", *modes])
    steps = fixed.to_steps(np.column_stack([table[name] for name in modes]))
    fixed.pixels.check(steps.min(initial=0), steps.max(initial=0))
    arrays = {
        "features": steps.T.astype(np.int32),
        "weights": table["size"],
        "numbers": table["label"].astype(np.int64),
    }
    job.scratch.write("points", index, arrays)


def _read_chunk(job: Job, backend: Backend, index: int) -> Callable[[], Points]:
    box = job.plan.chunks.box(index)
    pixels = job.source.open().read(box, backend.host_array)
    return lambda: Points(
        _features(job, backend, pixels), None, lambda: raster_indices(box, job.plan.image.shape).ravel()
    )


def _read_stored(job: Job, backend: Backend, index: int) -> Callable[[], Points]:
    stored = job.scratch.open("points", index)
    features, weights = stored["features"], stored["weights"]
    return lambda: Points(backend.to_device(features), backend.to_device(weights), lambda: stored["numbers"])


def _cluster(run: Run, config: KMeansConfig, read: ReadPart, parts: int, batches: list[range] | None) -> dict[str, Any]:
    """With no batches, the parts are resident."""
    job = run.job
    if batches is None:
        run.complete("lloyd", partial(_fit_resident, config=config, read=read, parts=parts), 1, key="centres")
    elif job.scratch.unfinished("centres", 1):

        def fold(step: Callable[..., Any], combine: Callable[..., Any]) -> Any:
            task = partial(_fold_batch, read=read, step=step, combine=combine)
            return functools.reduce(combine, (result for _, result in run.executor.map("lloyd", task, job, batches)))

        with run.timed("lloyd"):
            _fit(job, config, fold)

    stored, fixed = job.scratch.open("centres"), _fixed_point(job)
    table, moves = stored["table"], stored["moves"].item()
    if used := np.count_nonzero(table[:, 0]):
        if used < len(table):
            log.warning("only %d of the %d clusters have pixels: lower kmeans.clusters", used, len(table))
        if 0 < config.max_iter == moves and not _settled(job, moves):
            log.warning("k-means was still moving after %d iterations: raise kmeans.max_iter", moves)
    else:
        log.warning("every pixel is masked, so there are no clusters")
    return {
        "centers": fixed.to_units(stored["centres"]).tolist(),
        "inertia": kmeans.inertia(table) * fixed.step * fixed.step,
        "iterations": min(moves + 1, config.max_iter),
        "converged": moves < config.max_iter,
        "areas": table[:, 0].tolist(),
    }


def _settled(job: Job, moves: int) -> bool:
    """Centres can creep for hundreds of passes, by too little to be worth a warning."""
    if moves < 2:
        return False
    before, after = (job.scratch.open("lloyd", done)["centres"] for done in (moves - 1, moves))
    return np.abs(after - before).max() < STEPS / 10


def _fold_batch(job: Job, batch: range, read: ReadPart, step: Callable[..., Any], combine: Callable[..., Any]) -> Any:
    backend = get_backend(job.device)

    def result(index: int) -> Any:
        load = read(job, backend, index)
        with backend.turn():
            return step(backend, load())

    return functools.reduce(combine, map(result, batch))


def _fit_resident(job: Job, _: int, config: KMeansConfig, read: ReadPart, parts: int) -> None:
    backend = get_backend(job.device)
    loads = [read(job, backend, index) for index in range(parts)]
    with backend.turn():
        resident = [load() for load in loads]
        _fit(job, config, lambda step, combine: functools.reduce(combine, (step(backend, part) for part in resident)))


def _fit(job: Job, config: KMeansConfig, fold: Fold) -> None:
    moves = next(done for done in itertools.count() if not job.scratch.path("lloyd", done + 1).exists())
    if moves:
        centres = job.scratch.open("lloyd", moves)["centres"]
    elif config.centres:
        centres = _fixed_point(job).to_steps(np.array(config.centres)).astype(np.int64)
    else:
        centres = kmeans.first_centres(fold, config.clusters, config.seed)
    with Progress("k-means", config.max_iter - moves, "pass") as progress:
        for moved in itertools.islice(kmeans.lloyd(fold, centres), config.max_iter - moves):
            centres, moves = moved, moves + 1
            job.scratch.write("lloyd", moves, {"centres": centres})
            progress.advance(1)
    if not config.centres:
        centres = kmeans.dark_to_light(centres, kmeans.tally(fold, centres), job.plan.scaling.space == "luv")
    job.scratch.write(
        "centres", 0, {"centres": centres, "table": kmeans.tally(fold, centres), "moves": np.array([moves])}
    )
