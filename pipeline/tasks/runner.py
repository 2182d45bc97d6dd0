"""What runs the tasks of a stage, the context that each task is given, and the scratch in which it leaves its piece."""

import copy
import fnmatch
import hashlib
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from pipeline.algorithms.chunk import halve
from pipeline.base.device import DeviceChoice, DeviceMemoryError, Hardware
from pipeline.base.errors import DamagedError
from pipeline.base.geometry import Box, Grid, Vec
from pipeline.base.limits import MIN_CHUNK
from pipeline.base.retry import retry
from pipeline.cluster.executor import Executor, map_with_progress
from pipeline.sources import Source
from pipeline.sources.info import ImageInfo
from pipeline.store import Store
from pipeline.store.files import Manifest, OutputWriter, StoredFile
from pipeline.store.pieces import Arrays, Piece, write_piece
from pipeline.store.urls import Location, Url, is_within
from pipeline.tasks.sizing import REDUCTION_BYTES

_PER_FOLDER = 256  # files; each task lists the folder of its piece
_PIECE_FORMAT = 3  # raise it when what a task leaves changes, so that a resumed run takes no piece of older code
Value = TypeVar("Value")

_room = threading.Condition()
_reserved: list[int] = []  # the bytes of each large task that this process runs


@dataclass(frozen=True)
class Scratch:
    """The pieces of a run, each named by a *key*, which is usually its stage's, and the index of its task.

    A key's folder has the key's *lineage* in its name: a digest of the run's id and of every piece of the stages before
    it. So a piece is never taken for that of another run, or for one that was made from other pieces.
    """

    store: Store
    lineages: dict[str, str] = field(default_factory=dict)  # by key; the runner adds each as its stage begins

    def folder(self, key: str) -> str:
        """Name the folder of a key's pieces."""
        return f"{key}-{self.lineages[key]}"

    def write(self, key: str, index: int, arrays: Arrays, packed: Collection[str] = (), **facts: Any) -> None:
        """Leave a task's piece. `facts` are a few numbers for the runner; `files` names the outputs that it wrote."""
        write_piece(self.store, self._file(key, index), self._tag(key, index), arrays, packed, facts)

    def open(self, key: str, index: int = 0) -> Piece:
        """Open a finished task's piece."""
        return Piece(self.store, self._file(key, index), self._tag(key, index))

    def holds(self, key: str, index: int) -> bool:
        """Tell whether there is a file for a task. It may be damaged."""
        return self.store.has_file(self._file(key, index))

    def listed(self, key: str) -> list[int]:
        """List the tasks for which there is a file, in order."""
        folder = self.folder(key)
        return sorted(index for group in self._numbers(folder) for index in self._numbers(f"{folder}/{group}"))

    def keys(self, pattern: str, lineage: str) -> list[str]:
        """List the keys that match a glob pattern, and have a folder of this lineage."""
        return [name.rpartition("-")[0] for name in fnmatch.filter(self.store.names(), f"{pattern}-{lineage}")]

    def remove(self, key: str) -> None:
        """Delete a key's pieces."""
        self.store.delete_tree(self.folder(key))
        del self.lineages[key]

    def _numbers(self, folder: str) -> list[int]:
        return [int(name) for name in self.store.names(folder) if name.isdecimal()]

    def _file(self, key: str, index: int) -> str:
        return f"{self.folder(key)}/{index // _PER_FOLDER}/{index}"

    def _tag(self, key: str, index: int) -> str:
        return f"{_PIECE_FORMAT} {key} {self.lineages[key]} {index}"


@dataclass(frozen=True)
class TaskContext:
    """All that a task knows of its run. It travels to the workers, so it holds names and plain data, never pixels."""

    _source: Source | None
    image: ImageInfo
    chunks: Grid
    device: DeviceChoice
    scratch: Scratch
    store: Store  # where the result's files are written

    @property
    def source(self) -> Source:
        """The run's input. Only tasks that work on a stored result alone can run without one."""
        assert self._source is not None
        return self._source

    def afresh(self) -> Self:
        """Copy the context, so that its tasks read the stores as they are now."""
        return replace(
            self, scratch=replace(self.scratch, store=self.scratch.store.afresh()), store=self.store.afresh()
        )

    def outputs(self) -> OutputWriter:
        """Give a task the writer of its files of the result."""
        return OutputWriter(self.store)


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
    """Runs stages of tasks on an executor, and skips the tasks that are finished.

    Each step has a copy, with its own lineage and context. The copies share all that they note.
    """

    def __init__(
        self,
        executor: Executor,
        context: TaskContext,
        ome_zarr: str = "0.5",
        memory: int = REDUCTION_BYTES,
        run_id: str = "",
    ) -> None:
        """`run_id` tells this run's pieces from others. `memory` is what a worker's large tasks may take together."""
        self.executor: Executor = _Retrying(executor)
        self.context = context
        self.ome_zarr = ome_zarr
        self.memory = memory
        self.gains_columns: set[str] = set()  # the label sets to whose tables a step adds
        self.seconds: dict[str, float] = {}  # by stage
        self.entries: dict[str, Any] = {}  # of run.json, which the steps fill in
        self.reused: dict[str, int] = {}  # by step, the chunks that an interrupted run had finished
        self.starts_empty = False  # whether scratch is known to have no piece but those that this runner has noted
        self.copies: dict[str, Url] = {}  # in scratch, of the local inputs that workers may not see
        self._step = ""
        self._lineage = _digest(run_id.encode())
        self._checksums: dict[str, str] = {}
        self._receipts: dict[str, dict[int, Receipt]] = {}  # by the folder of the pieces

    @classmethod
    def alone(
        cls, executor: Executor, source: Source | None, image: ImageInfo, store: Store, chunk: Vec, device: DeviceChoice
    ) -> Self:
        """Make a runner whose scratch lies beside its files, for work that is no run of its own."""
        store.create(".scratch")
        context = TaskContext(source, image, Grid(image.shape, chunk), device, Scratch(store.at(".scratch")), store)
        return cls(executor, context, run_id=store.path().name)

    def for_step(self, name: str, needed: Sequence[Self]) -> Self:
        """Make the runner of a step, from those of the steps that it needs. Its tasks can read all their pieces."""
        runner = copy.copy(self)
        lineages = {key: lineage for each in needed for key, lineage in each.context.scratch.lineages.items()}
        runner.context = replace(self.context, scratch=Scratch(self.context.scratch.store, lineages))
        runner._lineage = _digest(" ".join(each._lineage for each in (self, *needed)).encode())
        runner._step = name
        return runner

    @property
    def files(self) -> Manifest:
        """The files that the stages have written so far."""
        return Manifest(self.context.store, dict(self._checksums))

    def forget(self, path: Location) -> str | None:
        """Have the next pass check the stage that wrote a damaged file. Returns the folder of its pieces, if any."""
        self._checksums.clear()
        self.context = self.context.afresh()
        self.starts_empty = False
        for folder, receipts in self._receipts.items():
            written = (
                self.context.store.path(key) for each in receipts.values() for key in each.facts.get("files", ())
            )
            if is_within(path, self.context.scratch.store.path(folder)) or path in written:
                del self._receipts[folder]
                return folder
        return None

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        """Add the block's time to a stage's."""
        started = time.perf_counter()
        yield
        self.seconds[stage] = self.seconds.get(stage, 0) + time.perf_counter() - started

    def note_reused(self, chunks: int) -> None:
        """Note how many chunks an interrupted run had finished for this step."""
        self.reused.setdefault(self._step, chunks)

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
        """Find the tasks of the next stage whose pieces and files are intact. Workers check them, once."""
        scratch = self.context.scratch
        scratch.lineages[key] = self._lineage
        if scratch.folder(key) not in self._receipts:
            listed = [] if self.starts_empty else scratch.listed(key)
            found = self.each("resume", partial(_intact, key=key), listed) if listed else ()
            self._receipts[scratch.folder(key)] = {index: receipt for index, receipt in found if receipt}
        return self._receipts[scratch.folder(key)]

    def unchained_keys(self, pattern: str) -> list[str]:
        """List the keys that match a glob pattern, and have pieces that follow from the stages so far."""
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
        on_client: bool = False,
        chained: bool = True,
    ) -> Completed:
        """Run those of the tasks 0 to `count` that are not finished.

        Their pieces have the key `key`, by default the stage's. `pixels` weighs a task for the progress bar.
        `task_bytes` is the most memory that one takes, if that can be much. `on_client` runs them in this process.

        A stage that is not `chained` leaves the lineage as it is, so a resumed run may skip it. Its pieces must follow
        from its key and from the chained stages before it.
        """
        key = key or stage
        receipts = self.finished(key)
        unfinished = [index for index in range(count) if index not in receipts]
        finish = partial(_finish, task=task, key=key, size=task_bytes, limit=self.memory)
        if on_client:
            with self.timed(stage):
                receipts |= {index: retry(finish, self.context, index) for index in unfinished}
        else:
            for index, receipt in self.each(stage, finish, unfinished, pixels):
                receipts[index] = receipt
        checksums, facts = zip(*(receipts[index] for index in range(count)), strict=True)
        if chained:
            self._lineage = _digest(self._lineage.encode() + np.array(checksums, "<u4").tobytes())
        for each in facts:
            self._checksums.update(each.get("files", {}))
        return Completed(list(facts), count - len(unfinished))

    def each_chunk(self, stage: str, task: Task) -> list[dict[str, Any]]:
        """Complete a task for each chunk, and return their facts."""
        chunks = self.context.chunks
        facts, reused = self.complete(stage, task, len(chunks), lambda index: chunks.box(index).size)
        self.note_reused(reused)
        return facts


def halve_if_out_of_memory(work: Callable[[Box], Value], box: Box) -> Iterator[tuple[Box, Value]]:
    """Give a box with the outcome of `work` on it. Where the device runs out of memory, do so for its halves."""
    try:
        outcome = work(box)
    except DeviceMemoryError:
        if max(box.shape) <= MIN_CHUNK:
            raise
    else:
        yield box, outcome
        return
    for half in halve(box, box.shape.index(max(box.shape))):
        yield from halve_if_out_of_memory(work, half)


@contextmanager
def reserve(size: int, limit: int) -> Iterator[None]:
    """Wait until `size` more bytes keep the process within `limit`. A task that is larger than that runs alone."""
    with _room:
        _room.wait_for(lambda: not size or not sum(_reserved) or sum(_reserved) + size <= limit)
        _reserved.append(size)
    try:
        yield
    finally:
        with _room:
            _reserved.remove(size)
            _room.notify_all()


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

    def showing(self, bars: Sequence[str]) -> AbstractContextManager[Callable[[str], None]]:
        return self.executor.showing(bars)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _intact(context: TaskContext, index: int, key: str) -> Receipt | None:
    """A task: the receipt of a finished task, if its piece and its files are as it left them."""
    with suppress(DamagedError):
        piece = context.afresh().scratch.open(key, index)
        piece.verify()
        for name, checksum in piece.facts.get("files", {}).items():
            StoredFile(context.store, name, checksum).checked(again=True)
        return Receipt(piece.checksum, piece.facts)
    return None


def _finish(context: TaskContext, index: int, task: Task, key: str, size: int, limit: int) -> Receipt:
    """A task: run `task` unless it is finished. When a worker dies, Dask runs even its finished tasks again."""
    with reserve(size, limit):
        if context.scratch.holds(key, index) and (receipt := _intact(context, index, key)):
            return receipt
        task(context, index)
    piece = context.scratch.open(key, index)
    return Receipt(piece.checksum, piece.facts)
