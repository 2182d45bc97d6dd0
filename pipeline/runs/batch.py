"""Run the inputs of a batch on one cluster.

The inputs' headers sort them into small and large. Where several workers share this machine's GPUs, a small input is
one task, which runs all its stages on the worker's threads. Any other input runs stage by stage, as it would alone.
"""

import logging
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from logging.handlers import BufferingHandler
from typing import TYPE_CHECKING

from pipeline.base.branches import Branches, current_branch
from pipeline.base.device import Hardware
from pipeline.base.errors import SetupError, UserError
from pipeline.base.idle_threads import map_ahead
from pipeline.base.redaction import logger_for
from pipeline.base.retry import retry
from pipeline.cluster.executor import Executor, ThreadExecutor, map_with_progress
from pipeline.cluster.start import Start
from pipeline.config import Config
from pipeline.results import releases, resume
from pipeline.results.batch import Batch, settings_digest
from pipeline.results.layers import SUMMARY
from pipeline.results.result import Result
from pipeline.results.resume import BATCH, scan_image
from pipeline.runs.finished import check_release
from pipeline.runs.members import for_one_image
from pipeline.sources import FileSource, open_image
from pipeline.store.bucket import store_at
from pipeline.store.urls import location

if TYPE_CHECKING:
    from pipeline.tasks import Shared

log = logger_for(__name__)

SMALL = 2**27  # pixels
_LEAST_SMALL = 2  # small inputs for each worker; fewer would leave threads idle
_STEPS = 100  # more than a run has; the priorities of two inputs lie so far apart
_AT_ONCE = 6  # inputs that run stage by stage

RunOne = Callable[..., Result]  # takes `config`, `overwrite`, `shared` and `start`, as `run_one` does
_Outcome = Result | UserError


class BatchRun:
    """Runs the `configs` of one `--shard`, and adds their outcomes to the `batch`."""

    def __init__(self, configs: list[Config], batch: Batch, overwrite: bool, run_one: RunOne, start: Start) -> None:
        self._configs = {_name(member): member for member in configs}
        self._batch = batch
        self._overwrite = overwrite
        self._run_one = run_one
        self._start = start
        self._stack = ExitStack()
        self._executor: Executor | None = None

    def run(self, config: Config, everyone: list[Config]) -> None:
        """Run all inputs. `config` is the batch's own, and `everyone` has the configs of all its shards."""
        batch = self._batch
        with self._stack:
            finished = {} if self._overwrite else _finished_results(self._configs)
            shared = self._shared_values(everyone, finished) if _shares_values(config) else None
            self._run_one = partial(self._run_one, shared=shared)
            settings = settings_digest(config, shared.digest if shared else None)
            batch.begin(settings, map(_name, everyone), self._overwrite)
            self._stack.callback(batch.refresh)
            self._run_inputs(config, [name for name in self._configs if name not in finished])
        batch.results = {name: batch.results[name] for name in self._configs if name in batch.results}
        batch.failures = {name: batch.failures[name] for name in self._configs if name in batch.failures}

    def _run_inputs(self, config: Config, unfinished: list[str]) -> None:
        names = list(self._configs)
        # An input that trains an SVM fills this process, and any input fills a lone worker on the CPU.
        if len(names) < 2 or (config.svm and config.svm.annotations):
            return self._run_in_turn(names)
        pixels = dict(
            zip(unfinished, map_ahead(_count_pixels, map(self._configs.__getitem__, unfinished)), strict=True)
        )
        if not any(pixels.values()):
            return self._run_in_turn(names)
        with self._cluster(max(pixels.values())) as executor:
            hardware = executor.hardware(config.compute.device)
            on_gpu = hardware.device.kind != "cpu"
            if not on_gpu and hardware.workers == 1:
                return self._run_in_turn(names)
            small = [name for name in names if pixels.get(name, 0) <= SMALL]
            sees_inputs = config.cluster.kind == "local"  # only local workers see all that this process sees
            if on_gpu and sees_inputs and hardware.workers > 1 and len(small) >= _LEAST_SMALL * hardware.workers:
                self._run_as_tasks(small, executor, hardware)
                names = [name for name in names if pixels.get(name, 0) > SMALL]
            self._run_at_once(names)

    def _cluster(self, pixels: int) -> AbstractContextManager[Executor]:
        """Give the batch's cluster. The first call starts it, and comes from the main thread."""
        if self._executor is None:
            self._executor = self._stack.enter_context(self._start(pixels * len(self._configs)))
        return nullcontext(self._executor)

    def _run_in_turn(self, names: list[str]) -> None:
        for name in names:
            self._record(name, self._run_stages(name))

    def _run_at_once(self, names: list[str]) -> None:
        """Run several inputs at once, so that one fills the workers that another leaves idle. It halves the time."""
        waiting = deque(enumerate(names))
        running: deque[tuple[str, Future[_Outcome]]] = deque()
        with Branches() as branches:
            while waiting or running:
                while waiting and len(running) < _AT_ONCE:
                    number, name = waiting.popleft()
                    running.append((name, branches.start(partial(self._run_stages, name), _STEPS * number, name)))
                name, outcome = running.popleft()
                self._record(name, outcome.result())

    def _run_as_tasks(self, names: list[str], executor: Executor, hardware: Hardware) -> None:
        """Run each input as one task. This process need not schedule its stages, which saves 34% of such a batch."""
        from pipeline.tasks.sizing import PROCESS_BYTES

        memory = PROCESS_BYTES + (hardware.memory - PROCESS_BYTES) // hardware.threads
        # Once every thread of the cluster has an input, a second thread for each would only wait for the GIL.
        threads = 2 if len(names) < hardware.threads * hardware.workers else 1
        share = Hardware(hardware.device, threads, memory)
        task = partial(_run_whole_input, run_one=self._run_one, overwrite=self._overwrite)
        items = [(self._configs[name], _stamp(self._configs[name])) for name in names]
        for (config, _), (error, warnings) in map_with_progress(executor, "inputs", task, share, items):
            for message in warnings:
                log.warning("[%s] %s", _name(config), message)
            self._record(_name(config), UserError(error) if error else Result(config.output.path))

    def _run_stages(self, name: str) -> _Outcome:
        config = self._configs[name]
        log.info("input %d of %d: %s", list(self._configs).index(name) + 1, len(self._configs), config.input.path)
        return _outcome_of(partial(self._run_one, config=config, overwrite=self._overwrite, start=self._cluster))

    def _record(self, name: str, outcome: _Outcome) -> None:
        path = str(self._configs[name].input.path)
        if isinstance(outcome, UserError):
            log.warning("%s failed: %s", path, outcome)
        self._batch.add(name, path, outcome)

    def _shared_values(self, everyone: list[Config], finished: dict[str, Result]) -> "Shared":
        """Work out what the batch shares, and refuse a finished result that was made with other values."""
        from pipeline.runs.sharing import shared_values

        shared = shared_values(everyone, self._batch.sharing, self._cluster)
        for result in finished.values():
            if result.record.fingerprints.get(BATCH) != shared.digest:
                raise resume.other_batch(result.path)
        return shared


def _name(config: Config) -> str:
    return location(config.output.path).name


def _shares_values(config: Config) -> bool:
    """Whether the results of a batch depend on statistics of all its inputs."""
    has_radius = config.meanshift is not None and config.meanshift.range_radius == "auto"
    return has_radius or config.features.calibrate == "batch" or bool(config.kmeans and config.kmeans.shared)


def _outcome_of(work: Callable[[], Result]) -> _Outcome:
    """Call `work`, and return an error that concerns one input alone in place of the result."""
    try:
        return work()
    except SetupError:
        raise
    except UserError as error:
        return error


def _finished_results(configs: dict[str, Config]) -> dict[str, Result]:
    """Find the results that are to stay. One of another config, or with outdated numbers, ends the batch at once."""
    found: dict[str, Result] = {}

    def check(name: str) -> Result:
        result = found[name] = Result(configs[name].output.path)
        config = for_one_image(configs[name])
        resume.check_same_config(result.record.config, config)
        if releases.is_earlier(result.record.config):
            source = retry(FileSource.of, config, True)
            check_release(result, config, source, retry(scan_image, config, source.open()))
        return result

    for name in configs:
        _outcome_of(partial(check, name))  # an input that fails here runs, or fails again, in its turn
    return found


def _count_pixels(config: Config) -> int:
    """Read an input's effort from its header. One that cannot be opened has no pixels, and fails in its turn."""
    with suppress(UserError), retry(open_image, for_one_image(config).input) as image:
        return image.effort
    return 0


def _stamp(config: Config) -> object:
    """Tell an input's finished result from any other in the same folder."""
    with suppress(OSError):
        return store_at(config.output.path).stamp(SUMMARY)
    return None


def _run_whole_input(
    share: Hardware, item: tuple[Config, object], run_one: RunOne, overwrite: bool
) -> tuple[str | None, list[str]]:
    """Run an input in a task, on a `share` of the worker. Returns the input's error, if any, and its warnings."""
    config, before = item
    # When a worker dies, Dask runs even its finished tasks again. They must not delete the result that they made.
    overwrite = overwrite and _stamp(config) in (before, None)
    work = partial(
        run_one, config=config, overwrite=overwrite, start=lambda _: nullcontext(ThreadExecutor(share=share))
    )
    warnings = BufferingHandler(sys.maxsize)
    warnings.addFilter(lambda record: record.levelno >= logging.WARNING and current_branch().name == _name(config))
    logging.getLogger("pipeline").addHandler(warnings)
    try:
        with Branches() as branches:
            outcome = _outcome_of(branches.start(work, name=_name(config)).result)
    finally:
        logging.getLogger("pipeline").removeHandler(warnings)
    return str(outcome) if isinstance(outcome, UserError) else None, [each.getMessage() for each in warnings.buffer]
