"""Lloyd's iterations, on one worker or as a task for each group of point sets. Each pass stores its centres."""

import functools
import itertools
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pipeline.algorithms import kmeans
from pipeline.algorithms.fixed_point import STEPS
from pipeline.algorithms.kmeans import Fold
from pipeline.backends import get_backend
from pipeline.base.progress import Progress
from pipeline.config.learning import KMeansConfig
from pipeline.results.record import KMeansRecord, real_sizes
from pipeline.stages.kmeans.points import (
    ReadPointSet,
    fixed_point,
)
from pipeline.stages.runner import StageRunner, TaskContext

log = logging.getLogger(__name__)


def fit_centres(
    runner: StageRunner, config: KMeansConfig, read: ReadPointSet, sets: int, groups: list[range] | None
) -> KMeansRecord:
    """Fit the centres to so many point sets. With no `groups`, one worker keeps them all on its device."""
    context = runner.context
    if groups is None:
        runner.complete("lloyd", partial(_fit_resident, config=config, read=read, sets=sets), 1, key="centres")
    elif context.scratch.unfinished("centres", 1):

        def fold(step: Callable[..., Any], combine: Callable[..., Any]) -> Any:
            task = partial(_fold_group, read=read, step=step, combine=combine)
            return functools.reduce(
                combine, (result for _, result in runner.executor.map("lloyd", task, context, groups))
            )

        with runner.timed("lloyd"):
            _fit(context, config, fold)

    stored, fixed = context.scratch.open("centres"), fixed_point(context)
    table, moves = stored["table"], stored["moves"].item()
    if used := np.count_nonzero(table[:, 0]):
        if used < len(table):
            log.warning("only %d of the %d clusters have pixels: lower kmeans.clusters", used, len(table))
        if 0 < config.max_iter == moves and not _settled(context, moves):
            log.warning("k-means was still moving after %d iterations: raise kmeans.max_iter", moves)
    else:
        log.warning("every pixel is masked, so there are no clusters")
    areas = table[:, 0].tolist()
    return KMeansRecord(
        centers=fixed.to_units(stored["centres"]).tolist(),
        inertia=kmeans.inertia(table) * fixed.step * fixed.step,
        iterations=min(moves + 1, config.max_iter),
        converged=moves < config.max_iter,
        areas=areas,
        **real_sizes(context.plan.image, areas),
    )


def _settled(context: TaskContext, moves: int) -> bool:
    """Whether the last pass moved the centres too little to warn of. They can creep for hundreds of passes."""
    if moves < 2:
        return False
    before, after = (context.scratch.open("lloyd", done)["centres"] for done in (moves - 1, moves))
    return np.abs(after - before).max() < STEPS / 10


def _fold_group(
    context: TaskContext, group: range, read: ReadPointSet, step: Callable[..., Any], combine: Callable[..., Any]
) -> Any:
    backend = get_backend(context.device)

    def result(index: int) -> Any:
        load = read(context, backend, index)
        with backend.stream():
            return step(backend, load())

    return functools.reduce(combine, map(result, group))


def _fit_resident(context: TaskContext, _: int, config: KMeansConfig, read: ReadPointSet, sets: int) -> None:
    backend = get_backend(context.device)
    loads = [read(context, backend, index) for index in range(sets)]
    with backend.stream():
        resident = [load() for load in loads]
        _fit(
            context,
            config,
            lambda step, combine: functools.reduce(combine, (step(backend, points) for points in resident)),
        )


def _fit(context: TaskContext, config: KMeansConfig, fold: Fold) -> None:
    moves = next(done for done in itertools.count() if not context.scratch.path("lloyd", done + 1).exists())
    if moves:
        centres = context.scratch.open("lloyd", moves)["centres"]
    elif config.centres:
        centres = fixed_point(context).to_steps(np.array(config.centres)).astype(np.int64)
    else:
        centres = kmeans.first_centres(fold, config.clusters, config.seed)
    with Progress("k-means", config.max_iter - moves, "pass") as progress:
        for moved in itertools.islice(kmeans.lloyd(fold, centres), config.max_iter - moves):
            centres, moves = moved, moves + 1
            context.scratch.write("lloyd", moves, {"centres": centres})
            progress.advance(1)
    if not config.centres:
        centres = kmeans.dark_to_light(centres, kmeans.tally(fold, centres), context.plan.scaling.space == "luv")
    context.scratch.write(
        "centres", 0, {"centres": centres, "table": kmeans.tally(fold, centres), "moves": np.array([moves])}
    )
