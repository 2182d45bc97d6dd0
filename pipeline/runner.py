"""Run a config from file to result."""

import logging
import time

from pydantic import TypeAdapter

from pipeline.cluster.executor import Executor
from pipeline.cluster.local import local_cluster
from pipeline.config import Config, load_config
from pipeline.config.load import ConfigLike
from pipeline.plan import Plan, make_plan
from pipeline.results.folder import ResultFolder
from pipeline.results.result import Result
from pipeline.sources import FileSource
from pipeline.stages.job import Job, Run
from pipeline.stages.sequence import run_stages

log = logging.getLogger(__name__)


def run(config: ConfigLike, overwrite: bool = False) -> Result:
    """Run a config, given as a path or a dict, and return its result with lazy layers and a lazy table.

    A whole result in the output folder is returned as it is, and an interrupted one is resumed. `overwrite` starts
    again. Raises `pipeline.UserError` for a fault in the config, the input or the device.
    """
    started = time.perf_counter()
    config = load_config(config)
    source = FileSource.of(config)
    source.open()
    folder = ResultFolder(config, source.fingerprint)
    with folder.claim(overwrite):
        if folder.whole and not overwrite:
            log.info("%s is already whole", folder.path)
        else:
            with local_cluster(config.compute, config.cluster) as executor:
                run_image(config, source, folder, executor, started)
    return Result(folder.path)


def run_image(config: Config, source: FileSource, folder: ResultFolder, executor: Executor, started: float) -> None:
    hardware = executor.hardware(config.compute.device)
    device = hardware.device
    log.info("device: %s (%s)%s", device.kind, device.name, f", since {device.reason}" if device.reason else "")
    planning = time.perf_counter()
    adapter = TypeAdapter(Plan)
    if folder.stored_plan is None:
        plan = make_plan(config, source.open(), hardware)
        folder.begin(adapter.dump_python(plan, mode="json"))
    else:
        plan = adapter.validate_python(folder.stored_plan)
        log.info("resuming the run in %s", folder.path)
    log.info("%s pixels in %d chunks of %s", _by(plan, plan.image.shape), len(plan.chunks), _by(plan, plan.chunk))

    job = Job(source, plan, config.compute.device, folder.scratch, folder.path)
    current = Run(job, executor, {"start": planning - started, "plan": time.perf_counter() - planning})
    found = run_stages(current, config)
    seconds = {"total": time.perf_counter() - started, **current.seconds}
    described = adapter.dump_python(plan, mode="json")
    folder.finish(
        {
            "image": described["image"],
            "features": {"space": plan.scaling.space, "range": described["scaling"]["ranges"]},
            "device": device.kind,
            "device_name": device.name,
            **found,
            "seconds": {stage: round(value, 3) for stage, value in seconds.items()},
        }
    )


def _by(plan: Plan, sides: tuple[int, ...]) -> str:
    return " x ".join(map(str, sides[-plan.image.ndim :]))
