"""Lloyd's iterations, on one worker or as a task for each group of point sets. Each pass stores its centres."""

import functools
import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pipeline.algorithms import kmeans
from pipeline.algorithms.features import STEPS, FixedPoint
from pipeline.algorithms.kmeans import Fold
from pipeline.algorithms.markers import MarkerScale
from pipeline.backends import get_backend
from pipeline.base.device import DeviceMemoryError
from pipeline.base.errors import DamagedError
from pipeline.base.geometry import Box
from pipeline.base.progress import Progress
from pipeline.base.redaction import logger_for
from pipeline.config.methods import KMeansConfig
from pipeline.methods.kmeans.points import Points, read_stored
from pipeline.results.record import KMeansRecord
from pipeline.tasks import SharedCentres
from pipeline.tasks.runner import StageRunner, TaskContext, halve_if_out_of_memory

log = logger_for(__name__)

_RESIDENT = 2**22  # features that one thread takes through all passes, if they are in several sets
_RESIDENT_ON_GPU = 32  # times as many, where they take at most a quarter of its memory


@dataclass(frozen=True)
class Clustering:
    """The settings of a run's k-means."""

    config: KMeansConfig
    fixed: FixedPoint  # its integer features
    is_luv: bool
    shared: SharedCentres | None  # the centres of the batch, if they are known
    markers: MarkerScale | None = None  # over cells or instances, the scale of their features once it is known

    def to_steps(self, centres: np.ndarray) -> np.ndarray:
        """Convert rows of features from the units of `kmeans.init` to integer steps."""
        return self.fixed.to_steps(self.markers.apply(centres.T).T if self.markers else centres)

    def to_units(self, steps: np.ndarray) -> np.ndarray:
        """Undo `to_steps`."""
        units = self.fixed.to_units(steps)
        return self.markers.undo(units.T).T if self.markers else units


def fit_centres(runner: StageRunner, points: Points, clustering: Clustering) -> KMeansRecord:
    """Fit the centres. Points that are few enough stay on one worker's device through all passes."""
    context, config = runner.context, clustering.config

    def fold(step: Callable[..., Any], combine: Callable[..., Any]) -> Any:
        task = partial(_fold_group, points=points, step=step, combine=combine)
        found = runner.executor.map("lloyd", task, context, points.groups)
        return functools.reduce(combine, (result for _, result in found))

    if not points.are_stored:
        runner.note_reused(points.sets if 0 in runner.finished("centres") else 0)
    fitted = None
    if points.sets == 1 or _are_few(runner, points.bound):
        with suppress(DeviceMemoryError):
            task = partial(_fit_resident, points=points, clustering=clustering)
            fitted = runner.complete("lloyd", task, 1, key="centres")
    fitted = fitted or runner.complete(
        "lloyd", lambda *_: _fit(context, clustering, fold), 1, key="centres", on_client=True
    )
    stored, fixed = context.scratch.open("centres"), points.fixed
    table, moves, last_move = stored["table"], fitted.facts[0]["moves"], fitted.facts[0]["last_move"]
    if used := np.count_nonzero(table[:, 0]):
        if used < len(table) and not clustering.shared:
            log.warning(
                "only %d of the %d clusters have %s: lower kmeans.clusters",
                used,
                len(table),
                config.over if clustering.markers else "pixels",
            )
        is_creeping = moves >= 2 and last_move < STEPS / 10  # as centres can for hundreds of passes
        if 0 < config.max_iter == moves and not is_creeping:
            log.warning("k-means was still moving after %d iterations: raise kmeans.max_iter", moves)
    elif not clustering.markers:
        log.warning("every pixel is masked, so there are no clusters")
    return KMeansRecord(
        centers=clustering.to_units(stored["centres"]).tolist(),
        inertia=kmeans.inertia(table) * fixed.step * fixed.step,
        iterations=min(moves + 1, config.max_iter),
        converged=moves < config.max_iter,
        areas=table[:, 0].tolist(),
    )


def _are_few(runner: StageRunner, points: int) -> bool:
    memory = runner.executor.hardware(runner.context.device).device.memory
    most = min(_RESIDENT * _RESIDENT_ON_GPU, memory // 48) if memory else _RESIDENT
    return points * runner.context.image.channels <= most


def _fold_group(
    context: TaskContext, group: range, points: Points, step: Callable[..., Any], combine: Callable[..., Any]
) -> Any:
    """A task: one step of a pass over some point sets. A chunk that does not fit the device is taken in pieces."""
    backend = get_backend(context.device)

    def result(index: int, box: Box | None = None) -> Any:
        load = points.read(backend, index, box)
        with backend.stream():
            return step(backend, load())

    def results(index: int) -> list[Any]:
        if points.are_stored:
            return [result(index)]
        member, chunk = points.locate(index)
        return [each for _, each in halve_if_out_of_memory(partial(result, index), member.context.chunks.box(chunk))]

    return functools.reduce(combine, itertools.chain.from_iterable(map(results, group)))


def _fit_resident(context: TaskContext, _: int, points: Points, clustering: Clustering) -> None:
    backend = get_backend(context.device)
    if points.are_stored and len(points.members) == 1:  # as one set, since each set costs a pass a wait for the device
        loads = [read_stored(points.members[0].context, backend, *range(points.sets))]
    else:
        loads = [points.read(backend, index) for index in range(points.sets)]
    with backend.stream():
        resident = [load() for load in loads]

        def fold(step: Callable[..., Any], combine: Callable[..., Any]) -> Any:
            return functools.reduce(combine, (step(backend, each) for each in resident))

        _fit(context, clustering, fold)


def _fit(context: TaskContext, clustering: Clustering, fold: Fold) -> None:
    """Leave the final centres as piece 0 of the key `centres`, and on the way those after pass n as piece n."""
    if shared := clustering.shared:
        centres, moves, last_move = np.array(shared.steps, np.int64), shared.moves, shared.last_move
    else:
        centres, moves, last_move = _iterate(context, clustering, fold)
    arrays = {"centres": centres, "table": kmeans.tally(fold, centres)}
    context.scratch.write("centres", 0, arrays, moves=moves, last_move=last_move)


def _iterate(context: TaskContext, clustering: Clustering, fold: Fold) -> tuple[np.ndarray, int, int]:
    """Find the final centres, the number of passes that moved one, and how far the last of those did."""
    config = clustering.config
    centres, moves, last_move = _last_pass(context) or (_first_centres(clustering, fold), 0, 0)
    with Progress("k-means", config.max_iter - moves, "pass") as progress:
        for moved in itertools.islice(kmeans.lloyd(fold, centres), config.max_iter - moves):
            centres, moves, last_move = moved, moves + 1, int(np.abs(moved - centres).max())
            context.scratch.write("centres", moves, {"centres": centres}, last_move=last_move)
            progress.advance(1)
    if not config.centres:
        centres = kmeans.dark_to_light(centres, kmeans.tally(fold, centres), clustering.is_luv)
    return centres, moves, last_move


def _last_pass(context: TaskContext) -> tuple[np.ndarray, int, int] | None:
    """The centres after the last pass that an interrupted run stored, that pass's number, and how far it moved them."""
    for moves in filter(None, reversed(context.scratch.listed("centres"))):
        with suppress(DamagedError):
            stored = context.scratch.open("centres", moves)
            return stored["centres"], moves, stored.facts["last_move"]
    return None


def _first_centres(clustering: Clustering, fold: Fold) -> np.ndarray:
    config = clustering.config
    if config.centres:
        return clustering.to_steps(np.array(config.centres)).astype(np.int64)
    if clustering.markers:
        return kmeans.best_first_centres(fold, config.clusters, config.seed, get_backend("cpu"))
    return kmeans.first_centres(fold, config.clusters, config.seed)
