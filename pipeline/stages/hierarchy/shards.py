"""The rounds of the hierarchy for a graph that no task can hold, with the same outcome as in one piece.

A *shard* is a range of ids. It decides for the objects in that range, and holds the edges whose higher end is one of
them, with a copy of the sums of both ends. So the edges of a vast background are spread over all shards. A round is
four shuffles:

1. offer   each shard's least edge for each of its ends, sent to the end's own shard
2. pick    each object's least edge of all; a mover is sent to the shard of its pick
3. join    the groups of the picks that do not move, with their new ids and sums, sent to the shards of their members
4. rename  the edges between the new ids, sent to their new shards, and the joins so far

The last is the *state* from which the next round, or a resumed run, goes on. Earlier pieces are then deleted.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from pipeline.algorithms import hierarchy
from pipeline.algorithms.adjacency import merge_edges
from pipeline.algorithms.hierarchy import MIX_BITS, NO_EDGE, Graph, peak_bytes
from pipeline.algorithms.rungs import ROUNDS_PER_RUNG, next_round
from pipeline.merge.numbering import groups
from pipeline.stages.hierarchy import whole
from pipeline.stages.hierarchy.problem import Problem, ReadJoins
from pipeline.stages.runner import StageRunner, TaskContext
from pipeline.stages.shuffle import Shuffle

_SHARES = 12  # a shard's graph takes this share of a worker's memory, and its task about three of them
_STEPS = ("offer", "pick", "join")


@dataclass(frozen=True)
class _Round:
    """What the tasks of one round know."""

    problem: Problem
    starts: np.ndarray  # the first part of each shard, and the number of parts
    name: str  # of the shards, in keys
    planned: int  # the round that the state has got to

    def step(self, step: str, planned: int | None = None) -> Shuffle:
        return Shuffle(f"{self.name}.{self.planned if planned is None else planned}.{step}", chained=False)

    def shard_of(self, ids: np.ndarray) -> np.ndarray:
        return self.problem.graph.firsts[self.starts].searchsorted(ids, "right") - 1

    @property
    def width(self) -> int:
        """Of a row that has an id and its sums."""
        return 2 + self.problem.channels


def merge_in_shards(runner: StageRunner, problem: Problem) -> ReadJoins:
    """Run rounds until the rest of the graph fits one task, and then the others there."""
    room = runner.memory // _SHARES + 1
    sizes = peak_bytes(np.diff(problem.graph.firsts), problem.edge_counts, problem.channels)
    starts = np.append(np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // room, prepend=-1)), problem.graph.parts)
    shards, name = len(starts) - 1, f"shards{room}"
    run = partial(Shuffle.run, runner=runner, stage="hierarchy", count=shards, task_bytes=3 * room)

    stored = (int(key.split(".")[1]) for key in runner.unchained_keys(f"{name}.*.state"))
    complete = (n for n in sorted(stored, reverse=True) if len(runner.finished(f"{name}.{n}.state")) == shards)
    now = _Round(problem, starts, name, next(complete, 0))
    state = run(now.step("state"), task=partial(_load, now=now))
    while sum(peak_bytes(each["ends"], each["edges"], problem.channels) for each in state) > runner.memory:
        lowest = min(facts["lowest"] for facts in run(now.step("offer"), task=partial(_offer, now=now)))
        if (number := next_round(now.planned, lowest)) is None:
            return partial(_read_joins, now=now, rest=None)
        run(now.step("pick"), task=partial(_pick, now=now, rung=number // ROUNDS_PER_RUNG))
        run(now.step("join"), task=partial(_join, now=now))
        state = run(now.step("state", number + 1), task=partial(_rename, now=now, number=number))
        for step in ("state", *_STEPS):
            now.step(step).discard(runner)
        now = _Round(problem, starts, name, number + 1)
    rest = now.step("rest").key
    runner.complete("hierarchy", partial(_finish, now=now), 1, key=rest, chained=False)
    return partial(_read_joins, now=now, rest=rest)


def _send_state(context: TaskContext, now: _Round, to: Shuffle, shard: int, graph: Graph, joins: np.ndarray) -> None:
    """Send each edge, with its ends, to its shard. `joins` are rows of a region, its parent and its rung."""
    edges = merge_edges(graph.edges)
    targets, addresses, ends = now.shard_of(graph.ids)[edges[:, 1]], [], []
    for target, places in groups(targets):
        ends.append(np.unique(edges[places, :2]))
        addresses.append(np.full(len(ends[-1]), target))
    address, end = (np.concatenate([np.empty(0, np.int64), *each]) for each in (addresses, ends))
    edges[:, :2] = graph.ids[edges[:, :2]]
    rows = {
        "edges": (targets, edges),
        "ends": (address, np.column_stack([graph.ids[end], graph.sums[end]])),
        "joins": (np.full(len(joins), shard), joins),
    }
    to.send(context, shard, rows, edges=len(edges), ends=len(end))


def _read_state(context: TaskContext, now: _Round, shards: range) -> Graph:
    """The edges of some shards, with their ends."""
    state = now.step("state")
    ends = np.concatenate([state.gather(context, "ends", shard, now.width) for shard in shards])
    ids, firsts = np.unique(ends[:, 0], return_index=True)
    sums = ends[firsts, 1:]
    del ends, firsts
    edges = np.concatenate([merge_edges(state.gather(context, "edges", shard, 3)) for shard in shards])
    for end in range(2):
        edges[:, end] = ids.searchsorted(edges[:, end])
    return Graph(ids, sums, edges)


def _load(context: TaskContext, shard: int, now: _Round) -> None:
    """A task: the first state, from the stored graph."""
    problem, parts = now.problem, range(*now.starts[shard : shard + 2])
    edges = np.concatenate([np.column_stack(problem.graph.edges(part, problem.edge_names)) for part in parts])
    edges = edges[edges[:, 0] != 0]
    ids, places = np.unique(edges[:, :2], return_inverse=True)
    edges[:, :2], sums = places.reshape(-1, 2), np.empty((len(ids), now.width - 1), np.int64)
    for part, rows in groups(problem.part_of(ids)):
        sums[rows] = problem.sums(part).T[ids[rows] - problem.graph.firsts[part]]
    _send_state(context, now, now.step("state"), shard, Graph(ids, sums, edges), np.empty((0, 3), np.int64))


def _offer(context: TaskContext, shard: int, now: _Round) -> None:
    graph = _read_state(context, now, range(shard, shard + 1))
    keys, picks = graph.picks(now.problem.unit)
    offers = np.column_stack([graph.ids, graph.sums, graph.ids[picks], graph.sums[picks, 0]])
    rows = {"offers": (now.shard_of(graph.ids), offers, keys)}
    now.step("offer").send(context, shard, rows, lowest=int(keys.min(initial=NO_EDGE)) >> MIX_BITS)


def _pick(context: TaskContext, shard: int, now: _Round, rung: int) -> None:
    nothing = [np.empty((0, now.width + 2), np.int64), np.empty(0, np.int64)]
    offers, keys = map(np.concatenate, zip(nothing, *now.step("offer").receive(context, "offers", shard), strict=True))
    reached = np.flatnonzero(keys >> MIX_BITS <= rung)  # an edge is offered to both ends, so every pick is among them
    order = reached[np.lexsort((keys[reached], offers[reached, 0]))]
    least = order[np.diff(offers[order, 0], prepend=0) != 0]
    offers = offers[least]
    ids, sizes, pick_ids, pick_sizes = (offers[:, column].copy() for column in (0, 1, -2, -1))
    moves = hierarchy.is_mover(keys[least], rung, sizes, ids, pick_sizes, pick_ids)
    rows = {
        "movers": (now.shard_of(pick_ids[moves]), offers[moves, :-1]),
        "hosts": (np.full(np.count_nonzero(~moves), shard), offers[~moves, :-2]),
    }
    now.step("pick").send(context, shard, rows)


def _join(context: TaskContext, shard: int, now: _Round) -> None:
    hosts = now.step("pick").gather(context, "hosts", shard, now.width)
    movers = now.step("pick").gather(context, "movers", shard, now.width + 1)
    movers = movers[np.isin(movers[:, -1], hosts[:, 0])]
    used, places = np.unique(hosts[:, 0].searchsorted(movers[:, -1]), return_inverse=True)
    joined = hosts[used]
    np.minimum.at(joined[:, 0], places, movers[:, 0])
    for column in range(1, now.width):
        np.add.at(joined[:, column], places, movers[:, column])
    members = np.append(hosts[used, 0], movers[:, 0])
    changes = np.column_stack([members, np.concatenate([joined, joined[places]])])
    now.step("join").send(context, shard, {"changes": (now.shard_of(members), changes)})


def _rename(context: TaskContext, shard: int, now: _Round, number: int) -> None:
    graph, joins = (
        _read_state(context, now, range(shard, shard + 1)),
        [now.step("state").gather(context, "joins", shard, 3)],
    )
    names = graph.ids.copy()
    for owner in {shard, *np.unique(now.shard_of(graph.ids)).tolist()}:
        changes = now.step("join").gather(context, "changes", owner, 1 + now.width)
        if owner == shard:
            lost = changes[changes[:, 0] != changes[:, 1], :2]
            joins.append(np.column_stack([lost, np.full(len(lost), number // ROUNDS_PER_RUNG)]))
        changes = changes[np.isin(changes[:, 0], graph.ids)]
        places = graph.ids.searchsorted(changes[:, 0])
        names[places], graph.sums[places] = changes[:, 1], changes[:, 2:]
    graph.ids, firsts, places = np.unique(names, return_index=True, return_inverse=True)
    graph.sums, graph.edges[:, :2] = graph.sums[firsts], places[graph.edges[:, :2]]
    _send_state(context, now, now.step("state", number + 1), shard, graph, np.concatenate(joins))


def _finish(context: TaskContext, _: int, now: _Round) -> None:
    graph = _read_state(context, now, range(len(now.starts) - 1))
    ids = graph.ids.copy()
    joins = now.problem.by_part(ids, *hierarchy.merge(graph, now.problem.unit, now.planned))
    context.scratch.write(now.step("rest").key, 0, {"joins": joins})


def _read_joins(context: TaskContext, part: int, now: _Round, rest: str | None) -> Iterator[list[np.ndarray]]:
    joins = now.step("state").gather(context, "joins", int(now.starts.searchsorted(part, "right")) - 1, 3)
    yield list(joins[now.problem.part_of(joins[:, 0]) == part].T)
    if rest:
        yield from whole.read_joins(context, part, rest)
