"""What runs the tasks of a stage, and the context that each task is given."""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.base.device import DeviceChoice
from pipeline.cluster.executor import Executor, ThreadExecutor, map_with_progress
from pipeline.plan import Plan
from pipeline.results.scratch import Scratch
from pipeline.sources import Source


@dataclass(frozen=True)
class TaskContext:
    """All that a task knows of its run. It travels to the workers, so it holds names and plain data, never pixels."""

    source: Source
    device: DeviceChoice
    scratch: Scratch
    folder: Path  # of the result
    _plan: Plan | None

    @property
    def plan(self) -> Plan:
        """The run's plan. Only tasks that do no more than copy pixels can run without one."""
        assert self._plan is not None
        return self._plan


class StageRunner:
    """Runs the stages of one image on an executor, and times them. It builds the context of their tasks."""

    def __init__(
        self,
        executor: Executor,
        source: Source,
        folder: Path,
        plan: Plan | None = None,
        device: DeviceChoice = "cpu",
        scratch: Scratch | None = None,
        ome_zarr: str = "0.5",
    ) -> None:
        self.executor, self.ome_zarr = executor, ome_zarr
        self.context = TaskContext(source, device, scratch or Scratch(folder / "scratch"), folder, plan)
        self.seconds: dict[str, float] = {}  # by stage
        self.reused_chunks: int | None = None

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        """Add the block's time to a stage's."""
        started = time.perf_counter()
        yield
        self.seconds[stage] = self.seconds.get(stage, 0) + time.perf_counter() - started

    def note_reused(self, chunks: int) -> None:
        """Note how many chunks an interrupted run had finished. The first stage that reads chunks counts."""
        if self.reused_chunks is None:
            self.reused_chunks = chunks

    def each(
        self,
        stage: str,
        task: Callable[[TaskContext, Any], Any],
        items: Sequence[Any],
        pixels: Callable[[Any], int] | None = None,
    ) -> Iterator[tuple[Any, Any]]:
        """Run a task for each item, and give the items with their results as they finish."""
        with self.timed(stage):
            yield from map_with_progress(self.executor, stage, task, self.context, items, pixels)

    def complete(
        self,
        stage: str,
        task: Callable[[TaskContext, int], None],
        count: int,
        pixels: Callable[[int], int] | None = None,
        key: str | None = None,
    ) -> int:
        """Run the tasks 0 to `count` that have no file under `key`, by default the stage's name, in scratch.

        Returns how many had one.
        """
        unfinished = self.context.scratch.unfinished(key or stage, count)
        for _ in self.each(stage, partial(_unless_done, task, key or stage), unfinished, pixels):
            pass
        return count - len(unfinished)


@contextmanager
def temporary_runner(source: Source, plan: Plan, device: DeviceChoice) -> Iterator[StageRunner]:
    """A runner on this process's threads, whose result folder is deleted when the block ends."""
    with tempfile.TemporaryDirectory(prefix="seamfree-") as folder:
        yield StageRunner(ThreadExecutor(), source, Path(folder), plan, device)


def _unless_done(task: Callable[[TaskContext, int], None], key: str, context: TaskContext, index: int) -> None:
    """Run a task that has no file yet. When a worker dies, Dask runs even its finished tasks again."""
    if not context.scratch.path(key, index).exists():
        task(context, index)
