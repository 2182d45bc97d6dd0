"""Run tasks on a Dask cluster."""

import dataclasses
import itertools
import queue
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from distributed import Client, Future, KilledWorker

from pipeline.backends.device import DeviceChoice, Hardware
from pipeline.cluster.launch import Launcher
from pipeline.cluster.worker import probe
from pipeline.errors import RunError, SetupError, UserError

BATCH = 1024  # tasks that are sent at once; the scheduler never holds more than two batches


class DaskExecutor:
    def __init__(self, client: Client, launcher: Launcher | None, timeout: float) -> None:
        self.client = client
        self._launcher, self._timeout = launcher, timeout
        self._last_seen = time.monotonic()  # when there last was a worker

    def hardware(self, choice: DeviceChoice) -> Hardware:
        wanted = self._launcher.workers if self._launcher else 1
        while (workers := self._count_workers()) < wanted and (not workers or self._waited() < 30):
            self._check_patience(workers)
            time.sleep(0.02)
        [(_, found)] = self.map("probe", probe, choice, [None])
        return dataclasses.replace(found, workers=self._count_workers())

    def map(
        self, stage: str, task: Callable[[Any, Any], Any], job: Any, items: Sequence[Any]
    ) -> Iterator[tuple[Any, Any]]:
        call, token = partial(_guarded, task, job), uuid.uuid4().hex
        waiting = enumerate(items)
        running: dict[Future, Any] = {}
        finished: queue.SimpleQueue[Future] = queue.SimpleQueue()
        try:
            while True:
                if len(running) <= BATCH and (batch := dict(itertools.islice(waiting, BATCH))):
                    # The dashboard groups tasks by the first part of their key.
                    keys = [(f"{stage}-{token}", place) for place in batch]
                    futures = self.client.map(call, list(batch.values()), key=keys, pure=False)
                    for future, item in zip(futures, batch.values(), strict=True):
                        running[future] = item
                        future.add_done_callback(finished.put)
                if not running:
                    return
                future = self._next(finished)
                result = self._result(future, stage)
                yield running.pop(future), result
                future.release()
        finally:
            if running and self.client.status == "running":
                self.client.cancel(list(running))

    def _next(self, finished: "queue.SimpleQueue[Future]") -> Future:
        while True:
            self._last_seen = time.monotonic()
            while True:
                try:
                    return finished.get(timeout=1)
                except queue.Empty:
                    if self._count_workers():
                        break
                    self._check_patience(0)

    def _result(self, future: Future, stage: str) -> Any:
        try:
            while True:
                try:  # if its worker has just died, the result must be made again
                    result = future.result(timeout=5)
                    break
                except TimeoutError:
                    self._check_patience(self._count_workers())
        except KilledWorker as error:
            raise RunError(
                f"a {stage} task killed every worker that ran it: if memory ran out, lower compute.chunk"
            ) from error
        if isinstance(result, _Refusal):
            raise result.error
        return result

    def _count_workers(self) -> int:
        return len(self.client.nthreads())

    def _waited(self) -> float:
        return time.monotonic() - self._last_seen

    def _check_patience(self, workers: int) -> None:
        if self._launcher is not None:
            self._launcher.check()
        if not workers and self._waited() > self._timeout:
            logs = self._launcher.logs if self._launcher else "the workers' logs"
            raise SetupError(
                f"no worker connected within cluster.timeout, {self._timeout:g} s. If jobs did start, set "
                f"cluster.interface to a network that their nodes share with this one, and see {logs}"
            )


@dataclasses.dataclass(frozen=True)
class _Refusal:
    """An error for the user, as a task's result. Raised, it would be logged by the worker with a traceback."""

    error: Exception


def _guarded(task: Callable[[Any, Any], Any], job: Any, item: Any) -> Any:
    try:
        return task(job, item)
    except (UserError, OSError) as error:
        error.__cause__ = error.__context__ = None
        return _Refusal(error.with_traceback(None))
