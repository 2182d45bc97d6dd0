"""Run tasks on a Dask cluster."""

import asyncio
import concurrent.futures
import itertools
import queue
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from distributed import Client, Future, KilledWorker

from pipeline.base import compiling
from pipeline.base.branches import current_branch
from pipeline.base.device import DeviceChoice, Hardware
from pipeline.base.errors import RunError
from pipeline.base.stage_titles import title
from pipeline.cluster.launch import Launcher, Roster
from pipeline.cluster.pool import CHECK_SECONDS, WorkerPool
from pipeline.cluster.worker import ALLOWED_CRASHES, CALLER, Failure, Unfit, run_task

SENT_AT_ONCE = 1024  # tasks that are sent to the scheduler together; at most twice as many are unfinished
_NEVER = {"seamfree: still to come": 1}  # a resource that no worker has
_RUN_AGAIN = object()  # in place of a result
_Fetch = concurrent.futures.Future[Any]  # of a task's result


@dataclass(frozen=True)
class _Task:
    item: Any
    crashes_before: int  # `Roster.crashes` when it was first sent


class DaskExecutor:
    """An `Executor` whose tasks run on a Dask cluster. An external cluster has no `roster`."""

    def __init__(self, client: Client, launcher: Launcher | None, roster: Roster | None, timeout: float) -> None:
        self.client = client
        self._roster = roster or Roster()
        self._has_callers = roster is not None  # the workers of an external cluster all call a user's function
        self._pool = WorkerPool(client, launcher, roster, timeout)
        self._loses_nodes = launcher is not None and launcher.remote
        self._topic = f"seamfree-compiling-{uuid.uuid4().hex}"
        self._is_listening = False
        self._compilers: set[str] = set()  # the threads of workers that have told of compiling

    def __enter__(self) -> Self:
        self._is_listening = True
        self.client.subscribe_topic(self._topic, self._note_compiling)
        return self

    def __exit__(self, *_: object) -> None:
        self._is_listening = False  # an event may still be on its way
        if self.client.status == "running":
            self.client.unsubscribe_topic(self._topic)
        self._forget_compilers()

    def _note_compiling(self, event: tuple[float, tuple[str, bool]]) -> None:
        name, is_compiling = event[1]
        self._compilers.add(name)
        compiling.ANYWHERE.note(name, is_compiling and self._is_listening)

    def _forget_compilers(self) -> None:
        while self._compilers:
            compiling.ANYWHERE.note(self._compilers.pop(), False)

    @contextmanager
    def showing(self, bars: Sequence[str]) -> Iterator[Callable[[str], None]]:
        """The dashboard draws only tasks. So each step waits for the last, which no worker can run, until replaced."""

        def submit(bar: str, *needs: Future, **options: Any) -> Future:
            return self.client.submit(bool, *needs, key=f"{bar}-{uuid.uuid4().hex}", **options)

        def finish(bar: str) -> None:
            held.append(submit(bar, priority=1))
            to_come[bar].popleft().release()

        last = submit(bars[-1], resources=_NEVER)
        to_come = {bar: deque[Future]() for bar in bars}
        for bar in bars[:-1]:
            to_come[bar].append(submit(bar, last))
        to_come[bars[-1]].append(last)
        held = deque(itertools.chain(*to_come.values()))
        try:
            yield finish
        finally:
            _release(held)

    def hardware(self, choice: DeviceChoice) -> Hardware:
        """Find the least hardware of any worker. From now on, a worker without this kind of device gets no tasks."""
        return self._pool.hardware(choice)

    def map(
        self, stage: str, task: Callable[[Any, Any], Any], context: Any, items: Sequence[Any]
    ) -> Iterator[tuple[Any, Any]]:
        call = partial(run_task, self._pool.gpu_kind, self._topic, task, context)
        name = f"{title(stage)}-{uuid.uuid4().hex}"  # the dashboard groups tasks by name
        numbers = itertools.count()
        waiting = (_Task(item, self._roster.crashes) for item in items)
        again: list[_Task] = []
        running: dict[_Fetch, tuple[Future, _Task]] = {}
        finished: queue.SimpleQueue[_Fetch] = queue.SimpleQueue()
        shown: deque[Future] = deque(maxlen=16 * SENT_AT_ONCE)  # the dashboard counts only tasks that have a future
        priority = current_branch().priority
        losses = self._pool.losses

        def send(tasks: list[_Task], workers: list[str] | None) -> None:
            keys = [(name, next(numbers)) for _ in tasks]
            where: dict[str, Any] = {"workers": workers, "allow_other_workers": True} if workers else {}
            where |= {"resources": {CALLER: 1}} if stage == "function" and self._has_callers else {}
            futures = self.client.map(
                call, [task.item for task in tasks], key=keys, pure=False, priority=priority, **where
            )
            for future, task in zip(futures, tasks, strict=True):
                running[fetch := self._fetch(future)] = future, task
                fetch.add_done_callback(finished.put)

        self._pool.restart_timeout()
        try:
            while True:
                if len(running) + len(again) <= SENT_AT_ONCE:
                    again += itertools.islice(waiting, SENT_AT_ONCE)
                if again and (workers := self._pool.placement()) != []:
                    send(again, workers)
                    again = []
                if not running and not again:
                    return
                self._pool.check()
                if losses != self._pool.losses:  # Dask would run a lost worker's finished tasks again, if we held them
                    losses = self._pool.losses
                    _release(shown)
                    self._forget_compilers()
                try:
                    fetch = finished.get(timeout=CHECK_SECONDS)
                except queue.Empty:
                    continue
                result = self._result(fetch, running[fetch][1], stage)
                future, sent = running.pop(fetch)
                if result is _RUN_AGAIN:
                    again.append(sent)
                    future.release()
                else:
                    self._roster.finished += 1
                    shown.append(future)
                    yield sent.item, result
        finally:
            # This ends their fetches too. Cancelling a fetch would cancel the request that it shares with others.
            if running and self.client.status == "running":
                self.client.cancel([future for future, _ in running.values()])
            _release(shown)

    def blocks_of(self, array: Any) -> Iterator[Any]:
        """Compute a Dask array, and yield its blocks in any order."""
        futures = self.client.futures_of(self.client.persist(array))
        finished: queue.SimpleQueue[_Fetch] = queue.SimpleQueue()
        for future in futures:
            self._fetch(future).add_done_callback(finished.put)
        left = len(futures)
        self._pool.restart_timeout()
        try:
            while left:
                self._pool.check()
                try:
                    fetch = finished.get(timeout=CHECK_SECONDS)
                except queue.Empty:
                    continue
                left -= 1
                yield fetch.result()
        finally:
            if left and self.client.status == "running":
                self.client.cancel(futures)
            _release(deque(futures))

    def _fetch(self, future: Future) -> _Fetch:
        """Ask for a task's result, without waiting. A busy worker is slow to answer, so requests must overlap."""
        gather = self.client.gather(future, asynchronous=True)
        return asyncio.run_coroutine_threadsafe(gather, self.client.loop.asyncio_loop)  # type: ignore[union-attr]

    def _result(self, fetch: _Fetch, task: _Task, stage: str) -> Any:
        try:
            result = fetch.result()
        except KilledWorker as error:
            # Dask also counts workers that left with their job or machine. The launcher limits how often that happens.
            if self._loses_nodes and self._roster.crashes - task.crashes_before < ALLOWED_CRASHES:
                return _RUN_AGAIN
            size = "instances.tile" if stage == "function" else "compute.chunk"
            raise RunError(
                f"a task of the stage '{title(stage)}' crashed every worker that ran it: try a lower {size}"
            ) from error
        if isinstance(result, Failure):
            raise result.error
        if isinstance(result, Unfit):
            self._pool.exclude([result])
            return _RUN_AGAIN
        return result


def _release(futures: deque[Future]) -> None:
    while futures:
        futures.pop().release()
