"""`instances.function`: the labels that the user's function gives overlapping tiles, joined by `algorithms.tiling`.

1. function  each tile: the function's labels, as run lengths
2. seams     each few tiles: the pairs of labels that join them to the next tiles
3. seams     one task: the group of each label that is in a pair
4. each chunk then reads its pixels' groups as the ids of `instances_of_ids`
"""

import math
from functools import lru_cache, partial

import numpy as np

from pipeline.algorithms.run_lengths import RunLengths
from pipeline.algorithms.tiling import Tiling, count_labels, is_kept, join_labels, matching_labels, paste_tile
from pipeline.backends import get_backend
from pipeline.base.errors import UserError
from pipeline.base.geometry import Box, ceil_div, vec
from pipeline.base.limits import MAX_CHUNKS, MAX_WINDOW
from pipeline.config.instances import InstancesConfig
from pipeline.labels import LabelSet
from pipeline.labels.measure import MeasureSpec
from pipeline.labels.things import Sizes
from pipeline.methods.instances.calling import UserFunction
from pipeline.methods.instances.ids import instances_of_ids
from pipeline.results.layers import INSTANCES
from pipeline.sources.info import ImageInfo
from pipeline.sources.placement.units import per_axis
from pipeline.store.pieces import Piece, Sections
from pipeline.tasks import Setup, Step
from pipeline.tasks.runner import StageRunner, TaskContext
from pipeline.tasks.sizing import Cost

_TILES = "function"
_PAIRS = "function.pairs"
_GROUPS = "function.groups"
_TOGETHER = 16  # tiles in a task of the seams, which takes little longer for one tile than it takes to send
_BYTES_PER_PAIR = 250  # while they are grouped


def steps(setup: Setup, sizes: Sizes) -> list[Step]:
    """Give the step `instances`. Nothing is imported yet."""
    assert setup.config.instances is not None
    tiling = _tiling(setup.config.instances, setup.info)
    spec = MeasureSpec.of_values(setup)
    find = partial(_find, setup=setup, tiling=tiling, spec=spec, sizes=sizes)
    return [Step(INSTANCES.name, find, makes=INSTANCES, cost=Cost(halo=(0, 0, 0), has_graph=True))]


def _tiling(config: InstancesConfig, image: ImageInfo) -> Tiling:
    """Lay out the tiles, and refuse those that are past a limit."""
    tile = vec(map(min, vec(per_axis("instances.tile", config.tile, image.axes)), image.shape))
    given = vec(per_axis("instances.overlap", config.overlap, image.axes), 0)
    overlap = vec(each if side < length else 0 for each, side, length in zip(given, tile, image.shape, strict=True))
    for axis, side, each in zip("zyx", tile, overlap, strict=True):
        if each >= side:
            raise UserError(
                f"instances.overlap is {each} along {axis}, but should be less than instances.tile, which is {side}. "
                "Both take one number, or one for each axis"
            )
    if (pixels := math.prod(tile)) > MAX_WINDOW:
        raise UserError(f"instances.tile holds {pixels:,} pixels, past the limit of {MAX_WINDOW:,}")
    tiling = Tiling(image.shape, tile, overlap)
    if (count := math.prod(tiling.grid.shape)) > MAX_CHUNKS:
        raise UserError(f"the image makes {count:,} tiles, past the limit of {MAX_CHUNKS:,}: raise instances.tile")
    return tiling


def _find(runner: StageRunner, setup: Setup, tiling: Tiling, spec: MeasureSpec, sizes: Sizes) -> LabelSet:
    task = partial(_label_tile, tiling=tiling, function=UserFunction.prepare(runner, setup.config))
    runner.complete(_TILES, task, len(tiling), lambda index: tiling.core(index).size)
    task = partial(_find_pairs, tiling=tiling)
    paired = runner.complete("seams", task, ceil_div(len(tiling), _TOGETHER), key=_PAIRS).facts
    counts = np.array([facts["pairs"] for facts in paired])
    task = partial(_group, tiling=tiling, pieces=np.flatnonzero(counts))
    runner.complete("seams", task, 1, key=_GROUPS, task_bytes=_BYTES_PER_PAIR * int(counts.sum()))
    return instances_of_ids(runner, partial(_read, tiling=tiling), spec, sizes)


def _label_tile(context: TaskContext, index: int, tiling: Tiling, function: UserFunction) -> None:
    """A task: one tile's labels, numbered from 1, with the pixels of each and those in the core."""
    box, image = tiling.box(index), context.image
    pixels = context.source.open().read(box, get_backend(context.device))
    if pixels.valid is not None and not pixels.valid.any():
        return context.scratch.write(_TILES, index, {})
    values = np.nan_to_num(pixels.values, posinf=0, neginf=0)  # a copy, which the function may change
    shape = box.shape[-image.ndim :]
    ends = zip("zyx", box.shift(image.origin).start, box.shift(image.origin).stop, strict=True)
    place = ", ".join(f"{axis} {start}:{stop}" for axis, start, stop in ends if axis in image.axes)
    labels = function.call(context, values.reshape(shape if image.channels == 1 else (*shape, -1)), shape, place)

    labels = np.ascontiguousarray(labels, np.uint64).reshape(box.shape)
    runs = RunLengths.encode(labels if pixels.valid is None else labels * pixels.valid)
    present = np.union1d(runs.values, np.zeros(1, np.uint64))
    if len(present) == 1:
        return context.scratch.write(_TILES, index, {})
    runs = RunLengths(runs.starts, present.searchsorted(runs.values).astype(np.uint32))
    numbers, core = runs.read(Box.of(box.shape)), tiling.core(index).within(box)
    sizes = np.column_stack([count_labels(each, len(present)) for each in (numbers, numbers[core.slices])])
    arrays = {"starts": runs.starts, "values": runs.values, "sizes": sizes}
    return context.scratch.write(_TILES, index, arrays, packed=arrays)


def _runs_of(tile: Piece) -> RunLengths:
    return RunLengths(tile["starts"], tile["values"])


def _find_pairs(context: TaskContext, number: int, tiling: Tiling) -> None:
    """A task: the pairs of labels that join some tiles to the next ones, as `join_labels` takes them."""

    @lru_cache(maxsize=4)
    def read(index: int) -> tuple[RunLengths, np.ndarray] | None:
        tile = context.scratch.open(_TILES, index)
        return (_runs_of(tile), tile["sizes"]) if "sizes" in tile else None

    found = [np.empty((0, 2, 3), np.int64)]
    for index in range(len(tiling))[number * _TOGETHER :][:_TOGETHER]:
        for following in tiling.following(index):
            if (own := read(index)) and (other := read(following)):
                tiles, overlap = {index: own, following: other}, tiling.box(index) & tiling.box(following)
                pairs = matching_labels(*(runs.read(overlap.within(tiling.box(at))) for at, (runs, _) in tiles.items()))
                ends = [
                    np.column_stack([labels + at * tiling.ids_per_tile, sizes[labels]])
                    for labels, (at, (_, sizes)) in zip(pairs.T, tiles.items(), strict=True)
                ]
                found.append(np.stack(ends, axis=1))
    context.scratch.write(_PAIRS, number, {"ends": np.concatenate(found)}, pairs=sum(map(len, found)))


def _group(context: TaskContext, _: int, tiling: Tiling, pieces: np.ndarray) -> None:
    """A task: by tile, the labels that are joined and the ids of their groups."""
    ends = [context.scratch.open(_PAIRS, index)["ends"] for index in pieces.tolist()]
    ids, groups = join_labels(np.concatenate([np.empty((0, 2, 3), np.int64), *ends]))
    owners, labels = np.divmod(ids, tiling.ids_per_tile)
    context.scratch.write(_GROUPS, 0, {"groups": Sections.grouped(owners, labels, groups)})


def _read(context: TaskContext, box: Box, tiling: Tiling) -> np.ndarray:
    """Give each pixel of a box the id of its group."""
    out = np.zeros(box.shape, np.int64)
    groups = context.scratch.open(_GROUPS)
    for index in tiling.meeting(box):
        if "sizes" not in (tile := context.scratch.open(_TILES, index)):
            continue
        pixels, in_core = tile["sizes"].T
        alone = (np.arange(len(pixels)) + index * tiling.ids_per_tile) * is_kept(in_core, pixels)
        joined, their_ids = groups.rows("groups", index, index + 1)
        alone[0] = alone[joined] = 0
        ids = alone.copy()
        ids[joined] = their_ids

        met = tiling.box(index) & box
        labels, core = _runs_of(tile).read(met.within(tiling.box(index))), tiling.core(index).within(met)
        paste_tile(labels, ids, alone, core.start, core.stop, met.within(box).start, out)
    return out
