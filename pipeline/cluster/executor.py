"""What stages need from a cluster, and the plain threads that stand in for one under `pipeline.segment`."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol

from pipeline.backends import get_backend
from pipeline.base.device import DeviceChoice, Hardware
from pipeline.base.idle_threads import IdleThreads
from pipeline.base.machine import allowed_cores, allowed_memory
from pipeline.base.progress import Progress
from pipeline.base.stage_titles import title


class Executor(Protocol):
    def hardware(self, choice: DeviceChoice) -> Hardware:
        """What the workers have. `auto` is decided there."""

    def map(
        self, stage: str, task: Callable[[Any, Any], Any], context: Any, items: Sequence[Any]
    ) -> Iterator[tuple[Any, Any]]:
        """Each item with `task(job, item)`, in any order. A task's error is raised here."""


class ThreadExecutor:
    def __init__(self, threads: int | None = None) -> None:
        self._threads = threads or allowed_cores()

    def hardware(self, choice: DeviceChoice) -> Hardware:
        return Hardware(get_backend(choice).device, self._threads, allowed_memory())

    def map(
        self, stage: str, task: Callable[[Any, Any], Any], context: Any, items: Sequence[Any]
    ) -> Iterator[tuple[Any, Any]]:
        with ThreadPoolExecutor(self._threads, stage) as pool:
            yield from zip(items, pool.map(partial(IdleThreads(self._threads).run, task, context), items), strict=True)


def map_with_progress(
    executor: Executor,
    stage: str,
    task: Callable[[Any, Any], Any],
    context: Any,
    items: Sequence[Any],
    pixels: Callable[[Any], int] | None = None,
) -> Iterator[tuple[Any, Any]]:
    """`executor.map` under a progress bar. `pixels` weighs an item for the bar, which otherwise counts tasks."""
    weigh = pixels or (lambda _: 1)
    with Progress(title(stage), sum(map(weigh, items)), "px" if pixels else "task") as progress:
        for item, result in executor.map(stage, task, context, items):
            progress.advance(weigh(item))
            yield item, result
