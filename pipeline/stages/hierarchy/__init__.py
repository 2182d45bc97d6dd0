"""From the regions' graph to the stored hierarchy of objects.

1. hierarchy  while the graph is too large for one task: its rounds, in `shards`
2. hierarchy  one task: all other rounds, in `whole`
3. hierarchy  each part: its regions' parents and rungs
"""

from functools import partial
from typing import NoReturn

import numpy as np

from pipeline.algorithms.rungs import NEVER
from pipeline.results.graph import StoredGraph
from pipeline.results.hierarchy import COUNTS, JOINS, Hierarchy
from pipeline.results.layers import HIERARCHY
from pipeline.results.manifest import OutputWriter
from pipeline.results.table import part_name, write_part
from pipeline.stages.hierarchy.problem import Problem, ReadJoins
from pipeline.stages.hierarchy.shards import merge_in_shards
from pipeline.stages.hierarchy.whole import merge_whole
from pipeline.stages.runner import StageRunner, TaskContext


def build_hierarchy(runner: StageRunner, graph: StoredGraph, edge_counts: np.ndarray) -> Hierarchy:
    """Merge the graph in the result's folder `hierarchy`, and store the outcome beside it."""
    read_joins: ReadJoins = _not_needed
    if len(runner.finished(JOINS)) < graph.parts:
        problem = Problem.of(runner.context.plan, graph, edge_counts)
        read_joins = merge_whole(runner, problem) or merge_in_shards(runner, problem)
    task = partial(_store_joins, firsts=graph.firsts, read_joins=read_joins)
    stored = runner.complete("hierarchy", task, graph.parts, key=JOINS, brief=True)
    counts = [(part, *pair) for part, facts in enumerate(stored.facts) for pair in facts["counts"]]
    runner.complete("hierarchy", partial(_store_counts, counts=counts), 1, key=COUNTS, here=True)
    return Hierarchy(runner.context.folder, runner.manifest(runner.context.folder / HIERARCHY))


def _not_needed(context: TaskContext, part: int) -> NoReturn:
    raise AssertionError("every part of the joins is finished")


def _store_joins(context: TaskContext, part: int, firsts: np.ndarray, read_joins: ReadJoins) -> None:
    """A task: one part of the table of joins."""
    first, stop = firsts[part : part + 2].tolist()
    parents, rungs = np.zeros(stop - first, np.int64), np.full(stop - first, NEVER, np.uint8)
    for regions, their_parents, their_rungs in read_joins(context, part):
        parents[regions - first], rungs[regions - first] = their_parents, their_rungs
    outputs, counts = OutputWriter(context.folder), np.bincount(rungs)
    write_part(outputs, context.folder / HIERARCHY / JOINS / part_name(part), {"parent": parents, "rung": rungs})
    used = [[rung, count] for rung, count in enumerate(counts.tolist()) if count]
    context.scratch.write(JOINS, part, {}, files=outputs.written, counts=used)


def _store_counts(context: TaskContext, _: int, counts: list[tuple[int, ...]]) -> None:
    outputs, columns = OutputWriter(context.folder), np.array(counts, np.int64).reshape(-1, 3).T
    table = dict(zip(("part", "rung", "regions"), columns, strict=True))
    write_part(outputs, context.folder / HIERARCHY / COUNTS / part_name(0), table)
    context.scratch.write(COUNTS, 0, {}, files=outputs.written)
