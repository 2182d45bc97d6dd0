"""Objects: the regions' hierarchy, and its cut at one scale as a layer and a table."""

import itertools
from functools import partial

import numpy as np

from pipeline.base.geometry import ceil_div
from pipeline.results.hierarchy import Cut, Hierarchy
from pipeline.results.layers import HIERARCHY, OBJECTS
from pipeline.stages.graph import Amend, find_edges, sums_table
from pipeline.stages.hierarchy import build_hierarchy
from pipeline.stages.layers import NumberedLayer, label_dtype
from pipeline.stages.lookup import Lookup, by_label
from pipeline.stages.measure import Grouping, measure_and_paint
from pipeline.stages.merging import Reduction
from pipeline.stages.numbering import Numbering, Table
from pipeline.stages.packing import OpenChunks
from pipeline.stages.runner import StageRunner, TaskContext

_KEY = "cut"
_PARTS = 6  # that one task cuts; each also needs the part before it


def graph_table(runner: StageRunner, amend: Amend | None = None) -> Table:
    """The table that a reduction must write for `merge_regions`. `amend` may change the sums that are stored."""
    assert runner.context.plan.objects is not None
    return sums_table(runner.context.folder / HIERARCHY, runner.context.plan.objects.layout, amend)


def merge_regions(runner: StageRunner, reduction: Reduction, numbered: Numbering) -> Hierarchy:
    """Store the graph and the hierarchy of the regions that a reduction has numbered."""
    folder, spec = runner.context.folder / HIERARCHY, runner.context.plan.objects
    assert spec is not None
    return build_hierarchy(runner, *find_edges(runner, reduction, numbered, spec.adjacency, folder))


def make_objects(
    runner: StageRunner, hierarchy: Hierarchy, scale: float, open_regions: OpenChunks, table_is_final: bool = True
) -> NumberedLayer:
    """Measure and paint the objects at a scale."""
    cut, spec = hierarchy.cut(scale), runner.context.plan.objects
    assert spec is not None
    runner.complete("measure", partial(_cut, cut=cut), ceil_div(len(cut.parts), _PARTS), key=_KEY)
    objects = Lookup(_KEY, "objects", "int64", np.append(cut.firsts[:-1:_PARTS], cut.firsts[-1]))
    grouping = Grouping(OBJECTS, spec, hierarchy.graph, objects.take, cut.count)
    return measure_and_paint(runner, grouping, open_regions, table_is_final)


def _cut(context: TaskContext, index: int, cut: Cut) -> None:
    """A task: the object of each region of some parts."""
    firsts, dtype = cut.firsts[index * _PARTS :][: _PARTS + 1].tolist(), label_dtype(cut.count)
    objects = [cut.objects_of(np.arange(first, stop)).astype(dtype) for first, stop in itertools.pairwise(firsts)]
    context.scratch.write(_KEY, index, {"objects": by_label(firsts[0], np.concatenate(objects))})
