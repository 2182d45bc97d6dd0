"""Label sets: labels 1..N with a row for each in a table. Regions, objects and instances are all of this one kind.

A method's step gives a `LabelSet`. `connect` makes one from linked pixels, and `measure.derive` from the labels of
another. `finishing_steps` then does the same for every set, in the steps that are named here:

    <set>.measured   its table of measurements
    <set>.layer      its layer, painted from the run lengths
    <set>.table      the measurements with the columns that other steps add; the result's table is written once
    <set>.done       the check that the layer and the table agree, and the set's entries in run.json
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pipeline.base.errors import UserError
from pipeline.labels.connect import Connected
from pipeline.labels.connect.sums import distinct
from pipeline.labels.paint import Painted, check_tally, copy_layer, paint_runs
from pipeline.labels.runs import Lookup, OpenChunks, by_label, label_dtype, read_relabelled
from pipeline.results.layers import REGIONS, Layer
from pipeline.results.table import Table, read_part, write_part
from pipeline.results.verify import Tally
from pipeline.store.files import INTERIM, Manifest, StoredFile
from pipeline.tasks import Step
from pipeline.tasks.runner import StageRunner, TaskContext


@dataclass(frozen=True)
class Measured:
    """A stored table of a label set. Only a table that this run has computed has a tally and its largest label."""

    table: Table
    tally: Tally | None = None
    largest: int = 0  # the most pixels that a label has
    painted: dict[str, tuple[Lookup, dict[int, int]]] = field(default_factory=dict)  # with each value's pixels
    is_copy: bool = False  # of an earlier result's table, which is in this one as it stands


@dataclass(frozen=True)
class LabelSet:
    """Labels 1..`count`, as the step that made them hands them on."""

    layer: Layer
    count: int
    open_chunks: OpenChunks  # reads their run lengths, in a task
    measure: Callable[[StageRunner], Measured]  # it stores their measurements under `measured_key`
    connected: Connected | None = None  # the reduction that they or their parents come from
    copied: Manifest | None = None  # the files of their layer in an earlier result, if those can stand as they are
    grids: tuple[float, ...] = ()  # that each selected channel is rounded to, if `measure.derive` made them


class Columns(NamedTuple):
    """Some more columns of a label set's table."""

    of_part: Callable[[TaskContext, int, dict[str, np.ndarray]], dict[str, Any]]  # from a part's measurements
    painted: str | None = None  # the column of them that `paint_column` will make a layer of


def measured_key(runner: StageRunner, layer: Layer) -> str:
    """Name the folder for a label set's measurements. They are the result's table if no step adds to them."""
    return f"{INTERIM}/{layer.table}" if layer.name in runner.gains_columns else layer.table


def finishing_steps(steps: Sequence[Step]) -> Iterator[Step]:
    """Give the steps that measure, paint and tabulate each label set that some steps make."""
    for name in (step.name for step in steps if step.makes and step.makes.is_label_set):
        columns = [step.name for step in steps if step.adds_to == name]
        yield Step(f"{name}.measured", lambda runner, labels: labels.measure(runner), (name,))
        yield Step(f"{name}.table", _add_columns, (name, f"{name}.measured", *columns))
        yield Step(f"{name}.layer", _paint, (name,))
        yield Step(f"{name}.done", _finish, (name, f"{name}.layer", f"{name}.table"))


def paint_column(
    runner: StageRunner, layer: Layer, labels: LabelSet, table: Measured
) -> tuple[Painted, dict[int, int]]:
    """Write a layer of categories from their column of a label set's table. Returns also each one's pixels."""
    lookup, areas = table.painted[layer.noun]
    relabelled = partial(read_relabelled, open_chunks=labels.open_chunks, relabel=lookup.take, dtype=lookup.dtype)
    painted = paint_runs(runner, layer, lookup.dtype, relabelled, _run_counts(labels))
    check_tally(layer, painted.tally, Tally.of([*areas], [*areas.values()]))
    return painted, areas


def _run_counts(labels: LabelSet) -> np.ndarray | None:
    return labels.connected.fragments if labels.connected else None


def _paint(runner: StageRunner, labels: LabelSet) -> Painted:
    if labels.copied:
        return copy_layer(runner, labels.layer, labels.copied)
    return paint_runs(runner, labels.layer, label_dtype(labels.count), labels.open_chunks, _run_counts(labels))


def _finish(runner: StageRunner, labels: LabelSet, painted: Painted, measured: Measured) -> None:
    runner.entries[labels.layer.name] = labels.count
    if measured.is_copy:
        return
    assert measured.tally is not None
    if painted.tally is not None and painted.tally != measured.tally and not labels.connected:
        raise UserError(f"the earlier {labels.layer.key} does not agree with its table: a file is missing or damaged")
    check_tally(labels.layer, painted.tally, measured.tally)
    if labels.layer == REGIONS and labels.count:
        runner.entries["largest_region_share"] = measured.largest / measured.tally.pixels


def _add_columns(runner: StageRunner, labels: LabelSet, measured: Measured, *columns: Columns) -> Measured:
    """Write the result's table, unless the measurements are that already."""
    if (measured.tally is not None or measured.is_copy) and not columns:
        return measured
    key, parts = f"{labels.layer.name}.assign", measured.table.parts
    task = partial(_write_part, parts=parts, columns=columns, table=labels.layer.table, key=key)
    written = runner.complete("assign", task, len(parts), key=key).facts
    firsts = np.cumsum([1, *(facts["rows"] for facts in written)])
    painted = {}
    for name, dtype in written[0]["dtypes"].items():
        areas = Counter[int]()
        for facts in written:
            areas.update(dict(facts["areas"][name]))
        painted[name] = Lookup(key, name, dtype, firsts), dict(areas)
    tally = Tally.total(facts["tally"] for facts in written)
    largest = max(facts["largest"] for facts in written)
    return Measured(Table(runner.files, labels.layer.table), tally, largest, painted)


def _write_part(
    context: TaskContext, index: int, parts: list[StoredFile], columns: Sequence[Columns], table: str, key: str
) -> None:
    """A task: one part of the table, and the painted columns by label."""
    rows = read_part(parts[index])
    channels = context.image.channels + len(context.image.measured)
    for c in itertools.takewhile(lambda c: f"mean_{c}" in rows, itertools.count(channels)):
        del rows[f"mean_{c}"], rows[f"std_{c}"]  # an earlier result measured more than this run does
    added = {name: column for each in columns for name, column in each.of_part(context, index, rows).items()}
    outputs = context.outputs()
    write_part(outputs, table, index, rows | added)

    labels, sizes = rows["label"], rows["size"]
    painted = {each.painted: added[each.painted] for each in columns if each.painted}
    facts: dict[str, Any] = {
        "rows": len(labels),
        "tally": Tally.of(labels, sizes),
        "largest": int(sizes.max(initial=0)),
        "dtypes": {name: values.dtype.name for name, values in painted.items()},
        "areas": {name: _areas(values, sizes) for name, values in painted.items()},
    }
    arrays = {name: by_label(int(labels[0]) if len(labels) else 1, values) for name, values in painted.items()}
    context.scratch.write(key, index, arrays, files=outputs.written, **facts)


def _areas(values: np.ndarray, sizes: np.ndarray) -> list[tuple[int, int]]:
    """List each distinct value with the pixels of the rows that have it."""
    present, places = distinct(values.astype(np.int64))
    return list(zip(present.tolist(), np.bincount(places, sizes).astype(np.int64).tolist(), strict=True))
