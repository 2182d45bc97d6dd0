"""What runs the tasks of a stage, and the context that each task is given."""

import copy
import hashlib
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pipeline.base.branches import Branches
from pipeline.base.budget import reserve
from pipeline.base.device import DeviceChoice, Hardware
from pipeline.base.errors import DamagedError
from pipeline.base.retry import retry
from pipeline.cluster.executor import Executor, ThreadExecutor, map_with_progress
from pipeline.plan import Plan
from pipeline.plan.sizing import REDUCTION_BYTES
from pipeline.results.manifest import Checksums, Manifest, StoredFile
from pipeline.results.scratch import Scratch
from pipeline.sources import Source

Value = TypeVar("Value")

_LEAST_BUNDLES, _MOST_BUNDLED = 32, 8  # of brief tasks


@dataclass(frozen=True)
class TaskContext:
    """All that a task knows of its run. It travels to the workers, so it holds names and plain data, never pixels."""

    _source: Source | None
    device: DeviceChoice
    scratch: Scratch
    folder: Path  # where the result's files are written
    _plan: Plan | None

    @property
    def source(self) -> Source:
        """The run's input. Only tasks that work on a stored result alone can run without one."""
        assert self._source is not None
        return self._source

    @property
    def plan(self) -> Plan:
        """The run's plan. Only tasks that do no more than copy pixels can run without one."""
        assert self._plan is not None
        return self._plan


Task = Callable[[TaskContext, int], None]  # it leaves a piece in scratch under its stage's key and its own index


class Receipt(NamedTuple):
    """What the runner keeps of a finished task."""

    checksum: int  # of its piece
    facts: dict[str, Any]


class Completed(NamedTuple):
    """A stage whose tasks are all finished."""

    facts: list[dict[str, Any]]  # of each task
    reused: int  # how many were finished before


class StageRunner:
    """Runs the stages of one image on an executor, skips the tasks that are finished, and builds the tasks' context.

    The stages may be gone through more than once: after `forget`, the next pass redoes what is damaged.
    """

    def __init__(
        self,
        executor: Executor,
        source: Source | None,
        folder: Path,
        plan: Plan | None = None,
        device: DeviceChoice = "cpu",
        scratch: Path | None = None,
        ome_zarr: str = "0.5",
        memory: int = REDUCTION_BYTES,
        run_id: str = "",
    ) -> None:
        """`run_id` tells this run's pieces from others. `memory` is what a worker's large tasks may take together."""
        if scratch is None:
            (scratch := folder / ".scratch").mkdir(parents=True, exist_ok=True)
        self.executor: Executor = _Retrying(executor)
        self.context = TaskContext(source, device, Scratch(scratch), folder, plan)
        self.ome_zarr, self.memory, self._run_id = ome_zarr, memory, run_id
        self.seconds: dict[str, float] = {}  # by stage
        self.reused_chunks: int | None = None
        self.fragments: np.ndarray | None = None  # after mean shift, each chunk's count of fragments and of runs
        self._receipts: dict[Path, dict[int, Receipt]] = {}  # by the folder of the pieces
        self.begin_pass()

    def begin_pass(self) -> None:
        """Go back to before the first stage."""
        self._lineage = _digest(self._run_id.encode())
        self.files: Checksums = {}  # that the stages have written

    def forget(self, path: Path) -> Path | None:
        """Have the next pass check the stage that wrote a file. Returns its pieces' folder, or None if no stage did."""
        name = path.relative_to(self.context.folder).as_posix() if path.is_relative_to(self.context.folder) else None
        for folder, receipts in self._receipts.items():
            if path.is_relative_to(folder) or any(name in each.facts.get("files", ()) for each in receipts.values()):
                del self._receipts[folder]
                return folder
        return None

    def manifest(self, *folders: Path) -> Manifest:
        """The files that the stages have written below some folders."""
        starts = tuple(f"{folder.relative_to(self.context.folder).as_posix()}/" for folder in folders)
        return Manifest(
            self.context.folder, {name: each for name, each in self.files.items() if name.startswith(starts)}
        )

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        """Add the block's time to a stage's."""
        started = time.perf_counter()
        yield
        self.seconds[stage] = self.seconds.get(stage, 0) + time.perf_counter() - started

    @contextmanager
    def beside(self, stages: Callable[["StageRunner"], Value], behind: int = 1) -> Iterator[Future[Value]]:
        """Run some stages in a branch, while the block runs others. Neither may read what the other leaves.

        The priority of their tasks is lower by `behind`.
        """
        other, scratch = copy.copy(self), self.context.scratch
        other.context, other.files = replace(self.context, scratch=Scratch(scratch.root, dict(scratch.lineages))), {}
        before = set(scratch.lineages.items())
        with Branches() as branches:
            yield (outcome := branches.start(partial(stages, other), behind))
        outcome.result()
        scratch.lineages.update(other.context.scratch.lineages.items() - before)
        self._lineage, self.files = _digest(f"{self._lineage} {other._lineage}".encode()), self.files | other.files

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

    def finished(self, key: str) -> dict[int, Receipt]:
        """The tasks of the stage that is next whose pieces and files are intact. Workers check them, once."""
        scratch = self.context.scratch
        scratch.lineages[key] = self._lineage
        if scratch.folder(key) not in self._receipts:
            listed = scratch.listed(key)
            found = self.each("resume", partial(_intact, key=key), listed) if listed else ()
            self._receipts[scratch.folder(key)] = {index: receipt for index, receipt in found if receipt}
        return self._receipts[scratch.folder(key)]

    def unchained_keys(self, pattern: str) -> list[str]:
        """The keys that match a glob pattern, and have pieces that follow from the stages so far."""
        return self.context.scratch.keys(pattern, self._lineage)

    def discard(self, key: str) -> None:
        """Delete the pieces of a stage that is not chained."""
        self._receipts.pop(self.context.scratch.folder(key), None)
        self.context.scratch.remove(key)

    def complete(
        self,
        stage: str,
        task: Task,
        count: int,
        pixels: Callable[[int], int] | None = None,
        key: str | None = None,
        task_bytes: int = 0,
        here: bool = False,
        chained: bool = True,
        brief: bool = False,
    ) -> Completed:
        """Run those of the tasks 0 to `count` that are not finished.

        Their pieces have the key `key`, by default the stage's. `pixels` weighs a task for the progress bar.
        `task_bytes` is the most memory that one takes, if that can be much. With `here` they run in this process.
        Tasks that are `brief` are sent a few at a time, since scheduling one would cost as much as running it.

        A stage that is not `chained` leaves the lineage as it is, so a resumed run may skip it. Its pieces must follow
        from its key and from the chained stages before it.
        """
        key = key or stage
        receipts = self.finished(key)
        unfinished = [index for index in range(count) if index not in receipts]
        finish = partial(_finish, task=task, key=key, size=task_bytes, limit=self.memory)
        if here:
            with self.timed(stage):
                receipts |= {index: retry(finish, self.context, index) for index in unfinished}
        elif brief:
            size = min(max(len(unfinished) // _LEAST_BUNDLES, 1), _MOST_BUNDLED)
            bundles = [unfinished[start : start + size] for start in range(0, len(unfinished), size)]
            for bundle, found in self.each(stage, partial(_finish_each, finish=finish), bundles):
                receipts.update(zip(bundle, found, strict=True))
        else:
            for index, receipt in self.each(stage, finish, unfinished, pixels):
                receipts[index] = receipt
        checksums, facts = zip(*(receipts[index] for index in range(count)), strict=True)
        if chained:
            self._lineage = _digest(self._lineage.encode() + np.array(checksums, "<u4").tobytes())
        for each in facts:
            self.files |= each.get("files", {})
        return Completed(list(facts), count - len(unfinished))


@contextmanager
def temporary_runner(source: Source, plan: Plan, device: DeviceChoice) -> Iterator[StageRunner]:
    """A runner on this process's threads, whose result folder is deleted when the block ends."""
    with tempfile.TemporaryDirectory(prefix="seamfree-") as folder:
        yield StageRunner(ThreadExecutor(), source, Path(folder), plan, device)


@dataclass(frozen=True)
class _Retrying:
    """An executor whose tasks try again after an error that may pass."""

    executor: Executor

    def hardware(self, choice: DeviceChoice) -> Hardware:
        return self.executor.hardware(choice)

    def map(
        self, stage: str, task: Callable[[Any, Any], Any], context: Any, items: Sequence[Any]
    ) -> Iterator[tuple[Any, Any]]:
        return self.executor.map(stage, partial(retry, task), context, items)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _intact(context: TaskContext, index: int, key: str) -> Receipt | None:
    """A task: the receipt of a finished task, if its piece and its files are as it left them."""
    with suppress(DamagedError):
        piece = context.scratch.open(key, index)
        piece.verify()
        for name, checksum in piece.facts.get("files", {}).items():
            StoredFile(context.folder / name, checksum).checked(again=True)
        return Receipt(piece.checksum, piece.facts)
    return None


def _finish_each(
    context: TaskContext, bundle: list[int], finish: Callable[[TaskContext, int], Receipt]
) -> list[Receipt]:
    return [finish(context, index) for index in bundle]


def _finish(context: TaskContext, index: int, task: Task, key: str, size: int, limit: int) -> Receipt:
    """A task: run `task` unless it is finished. When a worker dies, Dask runs even its finished tasks again."""
    with reserve(size, limit):
        if context.scratch.holds(key, index) and (receipt := _intact(context, index, key)):
            return receipt
        task(context, index)
    piece = context.scratch.open(key, index)
    return Receipt(piece.checksum, piece.facts)
