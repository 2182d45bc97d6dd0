"""One image on a running cluster, from its plan to its run.json."""

import logging
import threading
import time
from importlib import import_module

from pydantic import TypeAdapter

from pipeline.base.version import __version__
from pipeline.cluster.executor import Executor
from pipeline.config import Config
from pipeline.plan import Plan, make_plan
from pipeline.plan.describe import describe_device, describe_grid
from pipeline.results.folder import ResultFolder
from pipeline.results.record import FORMAT, FeaturesRecord, RunRecord
from pipeline.results.result import Result
from pipeline.sources import FileSource
from pipeline.stages.runner import StageRunner
from pipeline.stages.sequence import run_stages

log = logging.getLogger(__name__)

_PLAN = TypeAdapter(Plan)


def run_image(config: Config, source: FileSource, folder: ResultFolder, executor: Executor, started: float) -> None:
    hardware = executor.hardware(config.compute.device)
    log.info(describe_device(hardware))
    planning = time.perf_counter()
    if folder.stored_plan is None:
        plan = make_plan(config, source.open(), hardware)
        folder.begin(_PLAN.dump_python(plan, mode="json"))
    else:
        plan = _PLAN.validate_python(folder.stored_plan)
        log.info("resuming the run in %s", folder.path)
    for line in describe_grid(plan):
        log.info(line)

    # The client has nothing to do while tasks run, so the report's imports are free then.
    preloading = threading.Thread(target=import_module, args=["pipeline.report.table"])
    preloading.start()
    shared = source.sharing(folder.scratch.root)
    runner = StageRunner(
        executor, shared, folder.path, plan, config.compute.device, folder.scratch, config.output.ome_zarr
    )
    runner.seconds |= {"start": planning - started, "plan": time.perf_counter() - planning}
    try:
        found = run_stages(runner, config)
    finally:
        preloading.join()
    from pipeline.report import write_report  # preloaded above

    def record() -> RunRecord:
        seconds = {"total": time.perf_counter() - started, **runner.seconds}
        return RunRecord(
            format=FORMAT,
            version=__version__,
            **folder.identity,
            image=plan.image,
            features=FeaturesRecord(space=plan.scaling.space, range=plan.scaling.ranges),
            device=hardware.device.kind,
            device_name=hardware.device.name,
            workers=hardware.workers,
            **dict(found),
            seconds={stage: round(value, 3) for stage, value in seconds.items()},
        )

    with runner.timed("report"):
        write_report(Result.pending(folder.path, record()), shared.open())
    folder.finish(record())
