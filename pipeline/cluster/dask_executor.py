"""Run tasks on a Dask cluster."""

import dataclasses
import itertools
import queue
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from distributed import Client, Future, KilledWorker

from pipeline.base.device import DeviceChoice, Hardware
from pipeline.base.errors import RunError, SetupError, UserError
from pipeline.base.stage_titles import title
from pipeline.cluster.launch import Launcher
from pipeline.cluster.worker import probe, run_task

SENT_AT_ONCE = 1024  # tasks that are sent to the scheduler together; at most twice as many are unfinished


class DaskExecutor:
    """An `Executor` whose tasks run on a Dask cluster."""

    def __init__(self, client: Client, launcher: Launcher | None, timeout: float) -> None:
        self.client = client
        self._launcher, self._timeout = launcher, timeout

    def hardware(self, choice: DeviceChoice) -> Hardware:
        """What a worker has. It waits for the first node, and counts other nodes as having as many workers."""
        [(_, found)] = self.map("probe", probe, choice, [None])
        deadline = time.monotonic() + 30
        while (present := self._count_workers()) < found.workers and time.monotonic() < deadline:
            time.sleep(0.02)
        expected = found.workers * self._launcher.nodes if self._launcher else present
        return dataclasses.replace(found, workers=expected)

    def map(
        self, stage: str, task: Callable[[Any, Any], Any], context: Any, items: Sequence[Any]
    ) -> Iterator[tuple[Any, Any]]:
        call, token = partial(_guarded, task, context), uuid.uuid4().hex
        waiting = enumerate(items)
        running: dict[Future, Any] = {}
        finished: queue.SimpleQueue[Future] = queue.SimpleQueue()
        shown: deque[Future] = deque(maxlen=16 * SENT_AT_ONCE)  # the dashboard counts only tasks with a future
        try:
            while True:
                if len(running) <= SENT_AT_ONCE and (sent := dict(itertools.islice(waiting, SENT_AT_ONCE))):
                    # The dashboard groups tasks by the first part of their key.
                    keys = [(f"{title(stage)}-{token}", place) for place in sent]
                    futures = self.client.map(call, list(sent.values()), key=keys, pure=False)
                    for future, item in zip(futures, sent.values(), strict=True):
                        running[future] = item
                        future.add_done_callback(finished.put)
                if not running:
                    return
                future = self._wait_for_workers(finished.get, 1)
                result = self._result(future, stage)
                yield running.pop(future), result
                shown.append(future)
        finally:
            if running and self.client.status == "running":
                self.client.cancel(list(running))
            for future in shown:
                future.release()

    def _wait_for_workers(self, wait: Callable[..., Any], seconds: float) -> Any:
        """Call `wait` until it returns. Every `seconds`, check that there are workers, or that some can come."""
        last_seen = time.monotonic()
        while True:
            with suppress(queue.Empty, TimeoutError):
                return wait(timeout=seconds)
            if self._count_workers():
                last_seen = time.monotonic()
                continue
            if self._launcher is not None:
                self._launcher.check()
            if time.monotonic() - last_seen > self._timeout:
                logs = self._launcher.logs if self._launcher else "the workers' logs"
                raise SetupError(
                    f"no worker connected within cluster.timeout, {self._timeout:g} s. If jobs did start, set "
                    f"cluster.interface to a network that their nodes share with this one, and see {logs}"
                )

    def _result(self, future: Future, stage: str) -> Any:
        try:
            result = self._wait_for_workers(future.result, 10)  # if its worker has just died, the task runs again
        except KilledWorker as error:
            raise RunError(
                f"a task of the stage '{title(stage)}' crashed every worker that ran it: try a lower compute.chunk"
            ) from error
        if isinstance(result, _Failure):
            raise result.error
        return result

    def _count_workers(self) -> int:
        return len(self.client.nthreads())


@dataclasses.dataclass(frozen=True)
class _Failure:
    """An expected error, returned as a task's result. If it were raised, the worker would log it with a traceback."""

    error: Exception

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle calls an error's class with its `args`, which fails if `__init__` takes other arguments."""
        if isinstance(self.error, OSError):
            return _Failure, (self.error,)
        return _restore_failure, (type(self.error), self.error.args, vars(self.error))


def _restore_failure(kind: type[Exception], args: tuple[Any, ...], attributes: dict[str, Any]) -> _Failure:
    error = kind.__new__(kind, *args)
    vars(error).update(attributes)
    return _Failure(error)


def _guarded(task: Callable[[Any, Any], Any], context: Any, item: Any) -> Any:
    try:
        return run_task(task, context, item)
    except (UserError, RunError, OSError) as error:
        error.__cause__ = error.__context__ = None
        return _Failure(error.with_traceback(None))
