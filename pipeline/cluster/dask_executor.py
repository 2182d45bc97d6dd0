"""Run tasks on a Dask cluster."""

import dataclasses
import itertools
import uuid
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from distributed import Client, as_completed, get_worker

from pipeline.backends import get_backend
from pipeline.backends.device import DeviceChoice
from pipeline.cluster.resources import allowed_memory
from pipeline.errors import UserError
from pipeline.plan.sizing import Hardware

_BATCH = 1024  # tasks that are sent at once; the scheduler never holds more than two batches


class DaskExecutor:
    def __init__(self, client: Client, workers_per_node: int = 1) -> None:
        self.client = client
        self._workers_per_node = workers_per_node

    def hardware(self, choice: DeviceChoice) -> Hardware:
        [(_, found)] = self.map("probe", _probe, choice, [self._workers_per_node])
        return dataclasses.replace(found, workers=len(self.client.nthreads()))

    def map(
        self, stage: str, task: Callable[[Any, Any], Any], job: Any, items: Sequence[Any]
    ) -> Iterator[tuple[Any, Any]]:
        call, token = partial(_guarded, task, job), uuid.uuid4().hex
        waiting = enumerate(items)
        running: dict[Any, Any] = {}
        finished = as_completed(loop=self.client.loop, with_results=True)
        try:
            while True:
                if len(running) <= _BATCH and (batch := dict(itertools.islice(waiting, _BATCH))):
                    # The dashboard groups tasks by the first part of their key.
                    keys = [(f"{stage}-{token}", place) for place in batch]
                    futures = self.client.map(call, list(batch.values()), key=keys, pure=False)
                    running |= zip(futures, batch.values(), strict=True)
                    finished.update(futures)
                if not running:
                    return
                future, result = next(finished)
                if isinstance(result, _Refusal):
                    raise UserError(result.message)
                yield running.pop(future), result
        finally:
            if running:
                self.client.cancel(list(running))


@dataclasses.dataclass(frozen=True)
class _Refusal:
    """A UserError as a task's result. Raised, it would be logged by the worker with a traceback."""

    message: str


def _guarded(task: Callable[[Any, Any], Any], job: Any, item: Any) -> Any:
    try:
        return task(job, item)
    except UserError as error:
        return _Refusal(str(error))


def _probe(choice: DeviceChoice, workers_per_node: int) -> Hardware:
    return Hardware(get_backend(choice).device, get_worker().state.nthreads, allowed_memory() // workers_per_node)
