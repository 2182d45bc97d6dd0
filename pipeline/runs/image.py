"""One image on a running cluster, from its plan to its run.json."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from pipeline.base.branches import Branches, current_branch
from pipeline.base.errors import UserError
from pipeline.base.progress import Outline
from pipeline.base.redaction import logger_for
from pipeline.base.retry import retry
from pipeline.base.version import __version__
from pipeline.cluster.executor import Executor
from pipeline.cluster.startup import warm_up
from pipeline.config import Config
from pipeline.results.folder import ResultFolder
from pipeline.results.layers import REPORT, entry_of
from pipeline.results.record import FORMAT, FeaturesRecord, RunRecord
from pipeline.results.result import Result
from pipeline.runs.describe import describe_device, describe_grid
from pipeline.runs.plan import as_it_runs, make_plan
from pipeline.runs.reach import Reach
from pipeline.sources import FileSource
from pipeline.store.client import at_once
from pipeline.store.files import INTERIM, StoredFile
from pipeline.tasks import Shared, Step, run_steps, with_repairs
from pipeline.tasks.runner import Scratch, StageRunner, TaskContext
from pipeline.tasks.sizing import reduction_budget

log = logger_for(__name__)

_TASK_BYTES = 2**26  # of the files that one task checks
_FILE_BYTES = 2**19  # what a file counts for besides its length


def run_image(
    config: Config,
    source: FileSource,
    folder: ResultFolder,
    executor: Executor,
    started: float,
    shared: Shared,
    warnings: list[str],
) -> None:
    """Run all steps of one input into a folder that is claimed.

    `started` is when the run began, by `perf_counter`. `warnings` is the list that collects those of the run.
    """
    if config.instances:  # their surveys need numba. Loading it as the workers start saves 6% of 4 gigapixels of cells
        warm_up()
    staged, source = retry(as_it_runs, config, source, shared)
    hardware = executor.hardware(config.compute.device)
    log.info(describe_device(hardware))
    planning = time.perf_counter()
    plan = retry(lambda: make_plan(staged, source.open(), hardware, shared, folder.resumed_chunk))
    is_new = not folder.resumed_chunk
    if not is_new:
        log.info("resuming the run in %s", folder.path)
    else:
        folder.begin(plan.chunks.box_shape, plan.entries)
    for line in describe_grid(plan):
        log.info(line)

    device = hardware.device.kind  # never `auto`, so that no worker takes another kind than run.json names
    shared_source = source.sharing(folder.scratch.path())
    context = TaskContext(shared_source, plan.setup.info, plan.chunks, device, Scratch(folder.scratch), folder.staging)
    memory = reduction_budget(hardware)
    reach = Reach(executor)
    runner = StageRunner(reach, context, config.output.ome_zarr, memory, run_id=folder.staging.path().name)
    runner.starts_empty = is_new
    runner.seconds |= {"start": planning - started, "plan": time.perf_counter() - planning}

    def record(files: dict[str, str | None]) -> RunRecord:
        seconds = {"total": time.perf_counter() - started, **runner.seconds}
        scaling = plan.setup.scaling
        return RunRecord(
            format=FORMAT,
            version=__version__,
            config=config.recorded(),
            fingerprints=folder.fingerprints,
            image=plan.setup.info,
            features=FeaturesRecord(space=scaling.space, range=scaling.ranges, correction=source.correction),
            device=device,
            device_name=hardware.device.name,
            workers=hardware.workers,
            **dict(plan.findings(runner)),
            warnings=warnings or None,
            seconds={stage: round(value, 3) for stage, value in seconds.items()},
            files=files,
        )

    def one_pass(steps: list[Step]) -> None:
        folder.prepare()
        runner.copies = reach.prepare([(config, folder.inputs)], runner.context.scratch.store, folder.staging)
        # The report's imports overlap the steps, and its drawing the check. That saves 4% at 4 gigapixels.
        with Branches() as branches:
            branches.start(partial(import_module, "pipeline.report"))
            run_steps(runner, steps)
            files = {file.key: file.checksum for file in runner.files if entry_of(file.key) != INTERIM}
            report = branches.start(partial(_write_report, runner, record(files)), behind=0)
            check_outputs(runner, files)
            try:
                with runner.timed("report"):
                    files |= report.result()
            except UserError:
                check_outputs(runner, files)  # if a file was damaged just now, this names it
                raise
        folder.check_inputs()
        folder.finish(record(files))

    try:
        with _outlined(plan.steps, executor) as steps:
            with_repairs(partial(one_pass, steps), [folder.staging, folder.scratch], runner.forget)
    except UserError:
        folder.check_inputs()  # an input that is being rewritten looks damaged
        raise


@contextmanager
def _outlined(steps: list[Step], executor: Executor) -> Iterator[list[Step]]:
    """Show the steps and the report in the log and on the dashboard. Gives steps that say when they are done."""
    outline = Outline([*(step.name for step in steps), "report"])

    def run(step: Step, show: Callable[[str], None], *arguments: Any) -> Any:
        outcome = step.run(*arguments)
        outline.finish(step.name, show)
        return outcome

    with outline, executor.showing(outline.bars) as show:
        yield [replace(step, run=partial(run, step, show)) for step in steps]
        outline.finish("report", show)


def check_outputs(runner: StageRunner, files: dict[str, str | None]) -> None:
    """Read every file again, compare it with its checksum, and sync it. Workers do it, since their caches hold them."""
    shares: list[list[tuple[str, str | None]]] = []
    room = 0
    for key, checksum in files.items():
        if room <= 0:
            shares.append([])
            room = _TASK_BYTES
        shares[-1].append((key, checksum))
        room -= int(str(checksum).partition(":")[0]) + _FILE_BYTES
    for _ in runner.each("check", _check, shares):
        pass


def _check(context: TaskContext, files: list[tuple[str, str | None]]) -> None:
    def check(file: tuple[str, str | None]) -> None:
        StoredFile(context.store, *file).checked(again=True)
        context.store.sync(file[:1])

    # In a folder, more threads would only take the cores from the report.
    list((map if isinstance(context.store.path(), Path) else at_once)(check, files))


def _write_report(runner: StageRunner, record: RunRecord) -> dict[str, str]:
    """Write report.html, and return its checksum. This process draws it, unless it is busy with several inputs."""
    if current_branch().name:
        [(_, page)] = runner.executor.map("report", _draw_report, runner.context, [record])
    else:
        page = _draw_report(runner.context, record)
    outputs = runner.context.outputs()
    outputs.write(REPORT, page)
    outputs.store.sync(written := outputs.written)
    return written


def _draw_report(context: TaskContext, record: RunRecord) -> bytes:
    from pipeline.report import report_page

    return report_page(Result.pending(context.store, record), context.source.open())
