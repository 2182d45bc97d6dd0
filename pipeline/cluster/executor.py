"""What stages need from a cluster, and the plain threads that stand in for one under `pipeline.segment`."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol

from pipeline.backends import get_backend
from pipeline.backends.device import DeviceChoice, Hardware
from pipeline.cluster.resources import allowed_cores, allowed_memory
from pipeline.crew import Crew


class Executor(Protocol):
    def hardware(self, choice: DeviceChoice) -> Hardware:
        """What the workers have. `auto` is decided there."""

    def map(
        self, stage: str, task: Callable[[Any, Any], Any], job: Any, items: Sequence[Any]
    ) -> Iterator[tuple[Any, Any]]:
        """Each item with `task(job, item)`, in any order. A task's error is raised here."""


class ThreadExecutor:
    def __init__(self, threads: int | None = None) -> None:
        self._threads = threads or allowed_cores()

    def hardware(self, choice: DeviceChoice) -> Hardware:
        return Hardware(get_backend(choice).device, self._threads, allowed_memory())

    def map(
        self, stage: str, task: Callable[[Any, Any], Any], job: Any, items: Sequence[Any]
    ) -> Iterator[tuple[Any, Any]]:
        with ThreadPoolExecutor(self._threads, stage) as pool:
            yield from zip(items, pool.map(partial(Crew(self._threads).run, task, job), items), strict=True)
