"""Run one image: open it, claim its result folder, and start the cluster unless the result is complete."""

import time
from contextlib import AbstractContextManager
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from pipeline.base.branches import Branches
from pipeline.base.errors import UserError
from pipeline.base.geometry import vec
from pipeline.base.limits import check_chunk_count
from pipeline.base.redaction import logger_for
from pipeline.base.retry import retry
from pipeline.base.warning_log import collected_warnings
from pipeline.cluster.executor import Executor
from pipeline.cluster.start import Start, is_host_bound, pixels_for_workers, start_cluster
from pipeline.config import Config
from pipeline.results import batch as batches
from pipeline.results.folder import STATE, ResultFolder
from pipeline.results.layers import SUMMARY, looks_like_output
from pipeline.results.result import Result
from pipeline.results.resume import IMAGE, Inputs
from pipeline.runs.members import for_one_image
from pipeline.sources import FileSource
from pipeline.sources.placement.units import per_axis
from pipeline.store.guard import Guard
from pipeline.store.urls import is_within, location

if TYPE_CHECKING:
    from pipeline.tasks import Shared

log = logger_for(__name__)


def run_one(
    config: Config, overwrite: bool, guard: Guard, shared: "Shared | None" = None, start: Start | None = None
) -> Result:
    """Run one image, and touch no file that the `guard` protects.

    `shared` is what it has in common with others. Without `start` it has a cluster of its own.
    """
    with collected_warnings() as warnings:
        return _run_one(config, overwrite, start or partial(cluster_for, config), guard, shared, warnings)


def cluster_for(config: Config, pixels: int) -> AbstractContextManager[Executor]:
    """Start the cluster that a config asks for, for about so many pixels."""
    pixels = pixels_for_workers(config, pixels)
    return start_cluster(config.compute, config.cluster, pixels, is_host_bound(config, pixels))


def _run_one(
    config: Config, overwrite: bool, start: Start, guard: Guard, shared: "Shared | None", warnings: list[str]
) -> Result:
    started = time.perf_counter()
    config = for_one_image(config)
    source = retry(FileSource.of, config)
    image = retry(source.open)
    inputs = retry(Inputs.of, config, image, shared and shared.digest)
    if config.compute.chunk != "auto":  # the plan would say so too, but only once a cluster has started
        check_chunk_count(
            image.info.shape, vec(map(int, per_axis("compute.chunk", config.compute.chunk, image.info.axes)))
        )
    if config.cluster.performance_report:
        for each in (guard, Guard(inputs.local)):
            check_performance_report(config, each)
    folder = ResultFolder(config, inputs, [guard])
    if folder.fingerprints[IMAGE] != source.fingerprint:
        raise UserError(f"{config.input.path} is being written to: run the same command when that has ended")
    with folder.claim(overwrite):
        if folder.complete:
            from pipeline.runs.finished import check_finished  # only a repeated run needs its readers

            check_finished(result := Result(folder.path), config, source, folder.scans)
            log.info("%s is already complete", result.path)
            return result
        try:
            with Branches() as branches, start(image.effort) as executor:
                from pipeline.runs.image import run_image  # loading numba as workers start saves 11% of a small slide
                from pipeline.tasks import NOTHING_SHARED

                if config.svm and config.svm.annotations:  # it takes seconds, which would follow the regions' stages
                    branches.start(partial(import_module, "sklearn.svm"))
                run_image(config, source, folder, executor, started, shared or NOTHING_SHARED, warnings)
                cleaned = branches.start(folder.clean_up)  # as the workers end, which saves 4% at 4 gigapixels
            cleaned.result()
        except OSError as error:
            if error.errno is None:
                raise
            place = error.filename or folder.path
            raise OSError(
                error.errno, f"{place}: {error.strerror}. Finished work is kept: run the same command again to resume"
            ) from error
    return Result(folder.path)


def check_performance_report(config: Config, guard: Guard) -> None:
    """Refuse a `cluster.performance_report` that would replace an input, or a file of the result."""
    if config.cluster.performance_report:
        target, advice = location(config.cluster.performance_report), "choose another cluster.performance_report"
        guard.check(target, advice)
        folder, real = location(config.output.path).resolve(), target.resolve()
        names = real.parts[len(folder.parts) :] if is_within(real, folder) else ()
        if real == folder or any(
            looks_like_output(name) or name in (SUMMARY, STATE, batches.SUMMARY) for name in names
        ):
            raise UserError(f"{target} is a file of the result: {advice}")
