"""Objects: the regions' hierarchy, and its cut at one scale as a layer and a table."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from pipeline.results.hierarchy import Cut, Hierarchy
from pipeline.results.layers import HIERARCHY, OBJECTS
from pipeline.stages.graph import Amend, find_edges, sums_table
from pipeline.stages.hierarchy import build_hierarchy
from pipeline.stages.layers import NumberedLayer, OpenChunks, label_dtype
from pipeline.stages.lookup import Lookup, by_label
from pipeline.stages.measure import Grouping, measure_and_paint
from pipeline.stages.merging import Reduction
from pipeline.stages.numbering import Numbering, Table, reduce
from pipeline.stages.runner import StageRunner, Task, TaskContext

_KEY = "cut"


def reduce_and_merge(
    runner: StageRunner, reduction: Reduction, task: Task, tables: Sequence[Table], amend: Amend | None = None
) -> tuple[Numbering, Hierarchy]:
    """As `numbering.reduce`, and then the regions' graph and hierarchy. `amend` may change the sums that are stored."""
    folder, spec = runner.context.folder / HIERARCHY, runner.context.plan.objects
    assert spec is not None
    numbered = reduce(runner, reduction, task, [*tables, sums_table(folder, spec.layout, amend)])
    return numbered, build_hierarchy(runner, *find_edges(runner, reduction, numbered, spec.adjacency, folder))


def make_objects(
    runner: StageRunner, hierarchy: Hierarchy, scale: float, open_regions: OpenChunks, table_is_final: bool = True
) -> NumberedLayer:
    """Measure and paint the objects at a scale."""
    cut, spec = hierarchy.cut(scale), runner.context.plan.objects
    assert spec is not None
    runner.complete("measure", partial(_cut, cut=cut), len(cut.parts), key=_KEY)
    grouping = Grouping(OBJECTS, spec, hierarchy.graph, Lookup(_KEY, "objects", "int64", cut.firsts).take, cut.count)
    return measure_and_paint(runner, grouping, open_regions, table_is_final)


def _cut(context: TaskContext, part: int, cut: Cut) -> None:
    """A task: the object of each region of a part."""
    first, stop = cut.firsts[part : part + 2].tolist()
    objects = cut.objects_of(np.arange(first, stop)).astype(label_dtype(cut.count))
    context.scratch.write(_KEY, part, {"objects": by_label(first, objects)})
