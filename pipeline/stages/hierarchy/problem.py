"""The graph that is to be merged, as the tasks of the hierarchy read it, and the form in which they leave joins."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from pipeline.algorithms.backend import GraphPart
from pipeline.base.pieces import Sections
from pipeline.plan import Plan
from pipeline.results.graph import StoredGraph
from pipeline.stages.runner import TaskContext

# For a part of the graph, it gives some regions that have joined others, with their parents and their rungs.
ReadJoins = Callable[[TaskContext, int], Iterable[list[np.ndarray]]]


@dataclass(frozen=True)
class Problem:
    """A stored graph, and which of its columns the rule needs."""

    graph: StoredGraph
    sum_names: list[str]
    edge_names: list[str]
    unit: float  # the steps in a feature unit, over the area of a face across x
    edge_counts: np.ndarray  # of each part

    @classmethod
    def of(cls, plan: Plan, graph: StoredGraph, edge_counts: np.ndarray) -> "Problem":
        """For the regions of a plan."""
        assert plan.objects is not None
        layout, adjacency = plan.objects.layout, plan.objects.adjacency
        sums = ["size", *layout.names[layout.unfiltered_at : layout.moments_at]]
        unit = plan.objects.features.steps_per_unit / adjacency.areas[2]
        return cls(graph, sums, ["low", "high", adjacency.names[-1]], unit, edge_counts)

    @property
    def channels(self) -> int:
        return len(self.sum_names) - 1

    @property
    def regions(self) -> int:
        return int(self.graph.firsts[-1]) - 1

    @property
    def edges(self) -> int:
        return int(self.edge_counts.sum())

    def sums(self, part: int) -> np.ndarray:
        """A part's sums, as (column, region)."""
        return np.array(self.graph.sums(part, self.sum_names))

    def read(self, part: int) -> GraphPart:
        """A part's regions and edges."""
        return GraphPart(int(self.graph.firsts[part]), self.sums(part), *self.graph.edges(part, self.edge_names))

    def part_of(self, regions: np.ndarray) -> np.ndarray:
        """The part that holds each region."""
        return self.graph.firsts.searchsorted(regions, "right") - 1

    def by_part(self, ids: np.ndarray, parents: np.ndarray, rungs: np.ndarray) -> Sections:
        """Some objects in order with their parents and rungs, as a piece stores them."""
        return Sections(np.arange(self.graph.parts), ids.searchsorted(self.graph.firsts[1:]), ids, parents, rungs)
