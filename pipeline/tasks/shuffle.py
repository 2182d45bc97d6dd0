"""A shuffle: each task of a stage leaves rows for the tasks of the next, which read only their own."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pipeline.store.pieces import Arrays, Sections
from pipeline.tasks.runner import StageRunner, Task, TaskContext

Addressed = Sequence[np.ndarray]  # each row's target, and then arrays of integers with those rows


@dataclass(frozen=True)
class Shuffle:
    """The pieces under `key`, and one more that lists the senders of each target."""

    key: str
    chained: bool = True  # as in `StageRunner.complete`

    def run(self, runner: StageRunner, stage: str, task: Task, count: int, task_bytes: int = 0) -> list[dict[str, Any]]:
        """Run the tasks that `send`, and return their facts."""
        sent = runner.complete(stage, task, count, key=self.key, task_bytes=task_bytes, chained=self.chained).facts
        self._address(runner, stage, sent)
        return sent

    def run_on_chunks(self, runner: StageRunner, task: Task) -> None:
        """Run a task that `send`s for each chunk, in a stage that has the name of the key."""
        self._address(runner, self.key, runner.each_chunk(self.key, task))

    def discard(self, runner: StageRunner) -> None:
        """Delete its pieces."""
        runner.discard(self.key)
        runner.discard(self._senders)

    def send(
        self, context: TaskContext, index: int, rows: Mapping[str, Addressed], kept: Arrays | None = None, **facts: Any
    ) -> None:
        """Leave a task's piece, with some kinds of rows by name. The piece also holds `kept`, compressed."""
        arrays, targets, kept = {}, set(), kept or {}
        for name, (addresses, *given) in rows.items():
            columns = [np.asarray(column, np.int64) for column in given]
            if (addresses[1:] < addresses[:-1]).any():
                keys = addresses.astype(np.min_scalar_type(addresses.max()))  # short ones get a radix sort
                order = np.argsort(keys, kind="stable")
                addresses, columns = addresses[order], [column.take(order, axis=0) for column in columns]
            arrays[name] = Sections.grouped(addresses, *columns)
            targets |= set(arrays[name].index[:, 0].tolist())
        context.scratch.write(self.key, index, {**arrays, **kept}, kept, targets=sorted(targets), **facts)

    def receive(self, context: TaskContext, name: str, target: int) -> Iterator[list[np.ndarray]]:
        """From each sender in turn, the arrays of the rows for a target."""
        (senders,) = context.scratch.open(self._senders).rows("senders", target, target + 1)
        return (context.scratch.open(self.key, sender).rows(name, target, target + 1) for sender in senders.tolist())

    def gather(self, context: TaskContext, name: str, target: int, width: int) -> np.ndarray:
        """All rows for a target, where they are one array of so many columns."""
        return np.concatenate(
            [np.empty((0, width), np.int64), *(rows for (rows,) in self.receive(context, name, target))]
        )

    @property
    def _senders(self) -> str:
        return f"{self.key}.senders"

    def _address(self, runner: StageRunner, stage: str, sent: list[dict[str, Any]]) -> None:
        listing = partial(self._list_senders, targets=[facts["targets"] for facts in sent])
        runner.complete(stage, listing, 1, key=self._senders, on_client=True, chained=self.chained)

    def _list_senders(self, context: TaskContext, _: int, targets: list[list[int]]) -> None:
        senders = np.repeat(np.arange(len(targets)), list(map(len, targets)))
        addresses = np.array([target for each in targets for target in each], np.int64)
        order = np.argsort(addresses, kind="stable")
        context.scratch.write(self._senders, 0, {"senders": Sections.grouped(addresses[order], senders[order])})
