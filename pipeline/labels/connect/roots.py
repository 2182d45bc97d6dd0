"""The first half of the reduction: from each chunk's fragments to the root of every member.

1. stitch  each group of chunks: the pairs of fragments that their faces link
2. merge   each node of the merge tree, a height at a time: the root map of its pairs
3. merge   each leaf: the final root of each of its members, and the members' sums by root

A *face* is the outermost pixels of a chunk on one side, and faces are all that chunks exchange.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache, partial

import numpy as np

from pipeline.algorithms.adjacency import contacts
from pipeline.algorithms.backend import Fragments
from pipeline.algorithms.run_lengths import RunLengths
from pipeline.algorithms.sums import SumLayout
from pipeline.base.geometry import Box, Grid, Vec, ceil_div, vec
from pipeline.labels.connect.root_maps import BYTES_PER_PAIR, apply_map, join, read_map
from pipeline.labels.connect.sums import add_up, groups
from pipeline.store.pieces import Arrays, Piece, Sections
from pipeline.tasks.runner import StageRunner, TaskContext
from pipeline.tasks.sizing import Stripes, most_rows

_MOST_CHUNKS = 1024  # in a leaf
_LEAVES, _LEAST_CHUNKS = 16, 64  # so that several workers share a grid that would fit one leaf
_AXIS, _CUT, _HEIGHT, _PARENT, _PAIRS = range(6, 11)  # a node's columns, after the start and stop of its box
_GROUP = 8  # chunks in a stitch task
_PAIRS_AT_ONCE = 2**21
_RIMS_IN_A_SIDE = 16  # in a chunk with fewer, its rims would save little


@dataclass(frozen=True)
class MergeTree:
    """A k-d tree over the positions of chunks. A leaf joins the pairs inside it; any other node, those across its cut.

    Nodes are numbered by height, so the leaves come first and a node comes after all below it.
    """

    chunks: Grid
    nodes: np.ndarray

    @classmethod
    def build(cls, chunks: Grid, pairs: np.ndarray, most: int) -> "MergeTree":
        """`pairs` is (chunk, axis): how many each chunk has with the next one. A leaf touches about `most` or fewer."""
        pairs, rows = pairs.reshape(*chunks.counts, 3), []
        most_chunks = min(max(len(chunks) // _LEAVES, _LEAST_CHUNKS), _MOST_CHUNKS)

        def add(box: Box) -> int:
            touching = int(pairs[(box.grow((1, 1, 1)) & Box((0, 0, 0), box.stop)).slices].sum())
            if box.size == 1 or (touching <= most and box.size <= most_chunks):
                rows.append([*box.start, *box.stop, -1, 0, 0, -1, touching])
                return len(rows) - 1
            axis = max(range(3), key=lambda a: (box.shape[a] > 1, box.shape[a] * chunks.box_shape[a]))  # the least face
            cut = (box.start[axis] + box.stop[axis]) // 2
            low = Box(box.start, vec(cut if a == axis else box.stop[a] for a in range(3)))
            high = Box(vec(cut if a == axis else box.start[a] for a in range(3)), box.stop)
            halves = add(low), add(high)
            for half in halves:
                rows[half][_PARENT] = len(rows)
            across = int(pairs[..., axis][box.section(axis, cut - 1).slices].sum())
            rows.append([*box.start, *box.stop, axis, cut, 1 + max(rows[half][_HEIGHT] for half in halves), -1, across])
            return len(rows) - 1

        add(Box.of(chunks.counts))
        nodes = np.array(rows, np.int64)
        order = np.argsort(nodes[:, _HEIGHT], kind="stable")
        nodes[:, _PARENT] = np.append(np.argsort(order), -1)[nodes[:, _PARENT]]
        return cls(chunks, nodes[order])

    @property
    def levels(self) -> list[range]:
        """The nodes of each height, from the leaves up."""
        stops = np.cumsum(np.bincount(self.nodes[:, _HEIGHT])).tolist()
        return [range(start, stop) for start, stop in zip([0, *stops], stops, strict=False)]

    def place(self, node: int) -> tuple[int, int]:
        """A node's height, and its index among those of that height."""
        heights = self.nodes[:, _HEIGHT]
        return int(heights[node]), node - int(heights.searchsorted(heights[node]))

    def most_pairs(self, nodes: range) -> int:
        """The most pairs that any of these nodes can have to deal with."""
        return int(self.nodes[nodes.start : nodes.stop, _PAIRS].max())

    def box(self, node: int) -> Box:
        """The positions of a node's chunks."""
        return Box(vec(self.nodes[node, :3]), vec(self.nodes[node, 3:6]))

    def pixels(self, node: int) -> Box:
        """The pixels of a node's chunks."""
        box, cell = self.box(node), self.chunks.box_shape
        return Box(vec(np.multiply(box.start, cell)), vec(np.multiply(box.stop, cell))) & Box.of(self.chunks.shape)

    def faces(self, node: int) -> Iterator[tuple[int, int]]:
        """The faces whose pairs a node joins, each as a chunk and the axis along which the other chunk follows it."""
        box, (axis, cut) = self.box(node), self.nodes[node, [_AXIS, _CUT]].tolist()
        for chunk in Grid(self.chunks.counts, (1, 1, 1)).overlapping(box if axis < 0 else box.section(axis, cut - 1)):
            position = self.chunks.position(chunk)
            yield from ((chunk, a) for a in range(3) if (position[a] + 1 < box.stop[a] if axis < 0 else a == axis))

    def holding(self, chunks: np.ndarray) -> np.ndarray:
        """The nodes that hold any of these chunks, from the leaves up."""
        found = np.zeros(len(self.nodes), bool)
        for position in np.transpose(np.unravel_index(chunks, self.chunks.counts)):
            found |= ((self.nodes[:, :3] <= position) & (position < self.nodes[:, 3:6])).all(axis=1)
        return np.flatnonzero(found)

    def path_up(self, node: int) -> list[int]:
        """A node and all above it."""
        return [] if node < 0 else [node, *self.path_up(int(self.nodes[node, _PARENT]))]


@dataclass(frozen=True)
class Reduction:
    """What the reduction needs to know of the fragments that a stage leaves."""

    stage: str  # the key of the chunks' pieces
    axes: int  # links cross the faces along the last 2 or 3 axes
    layout: SumLayout
    stripes: Stripes
    has_graph: bool = False  # whether the contacts of its labels are needed
    is_ranked: bool = False  # whether `ranks` numbers its labels anew, and reads their sums from the slabs
    rim: int = 0  # a chunk also stores so many pixels of each side alone, for the halos of its neighbours

    def rims(self, chunk: Box) -> dict[str, Box]:
        """The boxes of a chunk that it stores alone, by name. A small chunk, or one of a stack, has none."""
        if not self.rim or chunk.shape[0] > 1 or min(chunk.shape[1:]) < _RIMS_IN_A_SIDE * self.rim:
            return {}
        steps = {"top": (0, -1, 0), "bottom": (0, 1, 0), "left": (0, 0, -1), "right": (0, 0, 1)}
        rest = np.subtract(chunk.shape, self.rim)
        return {name: chunk & chunk.shift(vec(rest * step)) for name, step in steps.items()}

    def open(self, context: TaskContext, step: str, index: int = 0) -> Piece:
        """The piece of a step's task."""
        return context.scratch.open(self.key(step), index)

    def key(self, step: str) -> str:
        """The key of a step's pieces."""
        return f"{self.stage}.{step}"

    @property
    def columns(self) -> tuple[int, int]:
        """Where a row's lowest values start, and its highest."""
        return self.layout.lowest_at, self.layout.highest_at

    def store(self, context: TaskContext, index: int, fragments: Fragments, **images: np.ndarray) -> None:
        """Leave a chunk's piece. `images` are stored with it. A chunk that has no fragment stores no arrays."""
        firsts, sums, runs = fragments.firsts, fragments.sums, fragments.runs
        arrays: dict[str, np.ndarray | Sections] = {}
        packed = {"starts": runs.starts, "values": runs.values, **images}
        if len(firsts):
            box = context.chunks.box(index)
            if self.has_graph:
                known = fragments.contacts
                arrays["contacts"] = (
                    contacts(runs, box.shape[2], len(firsts), self.layout.ndim, self.axes) if known is None else known
                )
                packed |= outer_layers(runs, box.shape, range(3 - self.layout.ndim, 3))
            packed |= {name: runs.read(rim.within(box)) for name, rim in self.rims(box).items()}
            found, on_face = faces(fragments, box.shape, range(3 - self.axes, 3))
            packed |= found
            by_stripe = Sections.grouped(firsts // self.stripes.pixels, firsts, sums)
            numbers = np.flatnonzero(on_face)
            arrays |= {
                "fragments": by_stripe,
                "on_faces": np.column_stack([firsts[numbers], numbers + 1, sums[numbers]]),
            }
            arrays |= packed
        context.scratch.write(self.stage, index, arrays, packed, fragments=len(firsts), runs=len(runs.values))


def find_roots(runner: StageRunner, reduction: Reduction) -> MergeTree:
    """Run the three steps, and return the tree whose leaves hold the outcome."""
    chunks, width, key = runner.context.chunks, reduction.layout.width, reduction.key
    task = partial(_stitch, reduction=reduction)
    stitched = runner.complete("stitch", task, ceil_div(len(chunks), _GROUP), key=key("stitch"))
    tree = MergeTree.build(chunks, np.concatenate([facts["pairs"] for facts in stitched.facts]), most_rows(width))
    for height, nodes in enumerate(tree.levels):
        pairs = tree.most_pairs(nodes)
        task = partial(_join, reduction=reduction, tree=tree, first=nodes.start)
        size = BYTES_PER_PAIR * pairs + 96 * min(pairs, _PAIRS_AT_ONCE)
        runner.complete("merge", task, len(nodes), key=key(f"join-{height}"), task_bytes=size)
    leaves = tree.levels[0]
    task, size = partial(_resolve, reduction=reduction, tree=tree), tree.most_pairs(leaves) * (16 * width + 64)
    runner.complete("merge", task, len(leaves), key=key("roots"), task_bytes=size)
    return tree


def _stitch(context: TaskContext, group: int, reduction: Reduction) -> None:
    """A task: the pairs on each face of some chunks. A face's key is 3 times its chunk plus its axis."""
    chunks, open_chunk = context.chunks, cache(partial(context.scratch.open, reduction.stage))
    keys = np.arange(3 * group * _GROUP, 3 * min((group + 1) * _GROUP, len(chunks)))

    def pairs_on(chunk: int, axis: int) -> np.ndarray:
        if chunks.position(chunk)[axis] + 1 < chunks.counts[axis] and f"last_{axis}" in open_chunk(chunk):
            following = open_chunk(chunk + chunks.strides[axis])
            if f"first_{axis}" in following:
                return linked_pairs(open_chunk(chunk)[f"last_{axis}"], following[f"first_{axis}"])
        return np.empty((0, 2), np.int64)

    pairs = [pairs_on(*divmod(key, 3)) for key in keys.tolist()]
    counts = list(map(len, pairs))
    arrays = {"pairs": Sections(keys, np.cumsum(counts), np.concatenate(pairs))}
    context.scratch.write(reduction.key("stitch"), group, arrays, pairs=counts)


def _open_map(context: TaskContext, reduction: Reduction, tree: MergeTree, node: int) -> Piece:
    height, index = tree.place(node)
    return reduction.open(context, f"join-{height}", index)


def _join(context: TaskContext, index: int, reduction: Reduction, tree: MergeTree, first: int) -> None:
    """A task: the root map of one node. The ends of its pairs first become their roots in the nodes below it."""
    node, open_group = first + index, lru_cache(4)(partial(reduction.open, context, "stitch"))
    shares: list[list[tuple[int, int]]] = [[]]  # of the node's faces, each with a bounded number of pairs
    count = 0
    for chunk, axis in tree.faces(node):
        if more := open_group(chunk // _GROUP).facts["pairs"][3 * (chunk % _GROUP) + axis]:
            if count // _PAIRS_AT_ONCE >= len(shares):
                shares.append([])
            shares[-1].append((chunk, axis))
            count += more

    @lru_cache(1)
    def read(share: int) -> np.ndarray:
        keys = ((chunk // _GROUP, 3 * chunk + axis) for chunk, axis in shares[share])
        pairs = np.concatenate([open_group(group).rows("pairs", key, key + 1)[0] for group, key in keys])
        if first:
            touched = [end for chunk, axis in shares[share] for end in (chunk, chunk + tree.chunks.strides[axis])]
            for below in tree.holding(np.array(touched)).tolist():
                if below < first:
                    apply_map(_open_map(context, reduction, tree, below), pairs)
        return pairs

    def read_pairs() -> Iterator[np.ndarray]:
        return map(read, range(len(shares) if count else 0))

    context.scratch.write(reduction.key(f"join-{tree.place(node)[0]}"), index, {"map": join(read_pairs, count)})


def _resolve(context: TaskContext, leaf: int, reduction: Reduction, tree: MergeTree) -> None:
    """A task: all that numbering needs of one leaf's members, and its count of roots in each stripe."""
    chunks, box, stripe = tree.chunks, tree.pixels(leaf), reduction.stripes.pixels
    span = np.ravel_multi_index(np.transpose([box.start, np.subtract(box.stop, 1)]), chunks.shape).tolist()
    open_chunk = cache(partial(context.scratch.open, reduction.stage))
    members, roots = np.empty((2, 0), np.int64)
    for node in tree.path_up(leaf):
        stored = _open_map(context, reduction, tree, node)
        apply_map(stored, roots)
        for more, their_roots in read_map(stored, *span):
            places = np.transpose(np.unravel_index(more, chunks.shape))
            inside = ((box.start <= places) & (places < box.stop)).all(axis=1)
            members, roots = np.append(members, more[inside]), np.append(roots, their_roots[inside])
    order = np.argsort(members, kind="stable")
    members, roots = members[order], roots[order]
    owners, numbers = chunks.boxes_of(members), np.empty(len(members), np.uint32)  # of the members, in their chunks

    def member_rows() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for chunk, places in groups(owners):
            on_faces = open_chunk(chunk)["on_faces"]
            rows = on_faces[on_faces[:, 0].searchsorted(members[places])]
            numbers[places] = rows[:, 1]
            yield roots[places], np.ascontiguousarray(rows[:, 2:])

    distinct, by_chunk = np.unique(roots), np.argsort(owners, kind="stable")
    sums = add_up(distinct, member_rows(), reduction.layout.width, reduction.columns)
    pieces = map(open_chunk, chunks.overlapping(box))
    counted = [piece.counts("fragments") for piece in pieces if "fragments" in piece]
    arrays: Arrays = {
        "by_chunk": Sections.grouped(owners[by_chunk], numbers[by_chunk], roots[by_chunk]),
        "by_stripe": Sections.grouped(members // stripe, members),
        "sums": Sections.grouped(distinct // stripe, distinct, sums.T),
        "roots": count_by_stripe([*counted, (members // stripe, np.full(len(members), -1))]),
    }
    context.scratch.write(reduction.key("roots"), leaf, arrays)


def count_by_stripe(counts: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Add up lists of stripes with a count for each. Returns the stripes whose total is not 0, above those totals."""
    stripes, places = np.unique(np.concatenate([stripes for stripes, _ in counts]), return_inverse=True)
    totals = np.bincount(places, np.concatenate([each for _, each in counts])).astype(np.int64)
    return np.array([stripes, totals])[:, totals != 0]


NO_FRAGMENT = -1


def faces(fragments: Fragments, shape: Vec, axes: range) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """A chunk's faces by name, and which of its fragments are on any of them.

    `first_<axis>` has the fragment at each pixel of the chunk's start along an axis. `last_<axis>` has that at its end,
    where the pixel is linked to the next chunk.
    """
    names, on_face = np.concatenate([[NO_FRAGMENT], fragments.firsts]), np.zeros(len(fragments.firsts) + 1, bool)
    found = {}
    for axis in axes:
        first, last = (fragments.runs.read(Box.of(shape).section(axis, at)) for at in (0, shape[axis] - 1))
        for side, numbers in (("first", first), ("last", last * fragments.crossings[axis])):
            found[f"{side}_{axis}"], on_face[numbers] = names[numbers], True
    return found, on_face[1:]


def outer_layers(runs: RunLengths, shape: Vec, axes: range) -> dict[str, np.ndarray]:
    """As `layers_<axis>`, the fragment numbers at a chunk's start and at its end along each axis, linked or not."""
    return {
        f"layers_{axis}": np.array([runs.read(Box.of(shape).section(axis, at)) for at in (0, shape[axis] - 1)])
        for axis in axes
    }


def linked_pairs(last: np.ndarray, first: np.ndarray) -> np.ndarray:
    """Each pair of fragments that is linked across the face between two chunks, once, as rows of (n, 2)."""
    last, first = last[last != NO_FRAGMENT], first[last != NO_FRAGMENT]
    pairs = np.column_stack([last, first])[np.lexsort((first, last))]
    new = np.ones(len(pairs), bool)
    new[1:] = (pairs[1:] != pairs[:-1]).any(axis=1)
    return pairs[new]
