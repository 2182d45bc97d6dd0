"""What every task is given, and what runs the tasks of a stage."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from pipeline.backends.device import DeviceChoice
from pipeline.cluster.executor import Executor
from pipeline.plan import Plan
from pipeline.progress import map_with_progress
from pipeline.results.scratch import Scratch
from pipeline.sources.image import Image


class Source(Protocol):
    def open(self) -> Image: ...


@dataclass(frozen=True)
class Job:
    source: Source
    plan: Plan
    device: DeviceChoice
    scratch: Scratch
    folder: Path


@dataclass
class Run:
    """The client's side of a job."""

    job: Job
    executor: Executor
    seconds: dict[str, float] = field(default_factory=dict)

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[stage] = self.seconds.get(stage, 0) + time.perf_counter() - started

    def each(
        self,
        stage: str,
        task: Callable[[Job, Any], Any],
        items: Sequence[Any],
        pixels: Callable[[Any], int] | None = None,
    ) -> Iterator[tuple[Any, Any]]:
        """Run a task for each item, and give the items with their results as they finish."""
        with self.timed(stage):
            yield from map_with_progress(self.executor, stage, task, self.job, items, pixels)

    def complete(
        self,
        stage: str,
        task: Callable[[Job, int], None],
        count: int,
        pixels: Callable[[int], int] | None = None,
        key: str | None = None,
    ) -> int:
        """Run the tasks 0 to `count` that have no file under `key`, by default the stage's name, in scratch.

        Returns how many had one.
        """
        unfinished = self.job.scratch.unfinished(key or stage, count)
        for _ in self.each(stage, partial(_unless_done, task, key or stage), unfinished, pixels):
            pass
        return count - len(unfinished)


def _unless_done(task: Callable[[Job, int], None], key: str, job: Job, index: int) -> None:
    """When a worker dies, Dask runs even its finished tasks again."""
    if not job.scratch.path(key, index).exists():
        task(job, index)
