"""Make instances of the pixels that share an *id*: any number but 0, however large, and in however many pieces.

1. split    each chunk: its *patches*, which are the connected pixels of one id there, with their sums
2. the reduction, which numbers the patches in raster order
3. gather   each chunk: each patch's id, for the slab that has the patch
4. gather   each slab: its first patch and its sums of each id, for that id's *bucket*
5. gather   each bucket: the very first patch of each id whose size is within the limits, for the slabs that asked
6. gather   each slab: each patch's first patch, and the rank of those that are first
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from pipeline.backends import get_backend
from pipeline.base.geometry import Box
from pipeline.labels import LabelSet
from pipeline.labels.connect import Connected, Labels, connect, slab_sizes
from pipeline.labels.connect.roots import Reduction
from pipeline.labels.connect.sums import add_columns
from pipeline.labels.fragments import Linked, fragments_of
from pipeline.labels.measure import MeasureSpec
from pipeline.labels.ranks import Ranking, ranked_set, store_ranks
from pipeline.labels.things import Sizes, ranked_reduction
from pipeline.results.layers import INSTANCES
from pipeline.tasks.runner import StageRunner, TaskContext
from pipeline.tasks.shuffle import Shuffle

ReadIds = Callable[[TaskContext, Box], np.ndarray]  # gives the (z, y, x) ids of a box as integers

_STAGE = "gather"
_BY_PATCH, _BY_ID, _FIRSTS = (Shuffle(f"ids.{name}") for name in ("by-patch", "by-id", "firsts"))
_RANKS = "ids.ranks"
_IDS_TOGETHER = np.uint64(4096)  # consecutive ids share a bucket, so that a slab usually writes to few
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # a product with it spreads any run of ids over the buckets


def instances_of_ids(
    runner: StageRunner, read: ReadIds, spec: MeasureSpec, sizes: Sizes, id_dtype: np.dtype | None = None
) -> LabelSet:
    """Make the label set of the ids that `read` gives. With `id_dtype`, its table keeps them as `source_label`."""
    reduction = ranked_reduction("split", spec)
    connected = connect(runner, reduction, partial(_find_patches, reduction=reduction, read=read, spec=spec), [])
    slabs = len(connected.firsts) - 1
    _BY_PATCH.run(runner, _STAGE, partial(_send_ids, reduction=reduction), len(runner.context.chunks))
    _BY_ID.run(runner, _STAGE, partial(_send_sums, connected=connected, buckets=slabs), slabs)
    _FIRSTS.run(runner, _STAGE, partial(_send_firsts, sizes=sizes), slabs)
    ranked = runner.complete(_STAGE, partial(_rank, firsts=connected.firsts), slabs, key=_RANKS)
    ranking = Ranking.of(connected, _RANKS, ranked.facts)
    more = None if id_dtype is None else partial(_source_labels, ranking=ranking, dtype=id_dtype)
    return ranked_set(runner, INSTANCES, ranking, spec.adjacency, more)


def _source_labels(
    context: TaskContext, labels: np.ndarray, ranking: Ranking, dtype: np.dtype
) -> dict[str, np.ndarray]:
    """Give the column of ids for some consecutive instances."""
    ids = (context.scratch.open(_RANKS, slab)["ids"][own] for slab, own in ranking.slabs_of(labels))
    return {"source_label": np.concatenate([np.empty(0, np.int64), *ids]).view(dtype)}


def _find_patches(context: TaskContext, index: int, reduction: Reduction, read: ReadIds, spec: MeasureSpec) -> None:
    """A task: the patches of one chunk, each with its id. None is linked to another chunk, since its id joins it."""
    core = context.chunks.box(index)
    ids = read(context, core)
    fragments = fragments_of(context, core, _linked(context, core, ids), spec.features, reduction.layout)
    places = np.unravel_index(fragments.firsts, context.image.shape)
    own = ids[tuple(place - start for place, start in zip(places, core.start, strict=True))]
    reduction.store(context, index, fragments, ids=own.astype(np.int64))  # a uint64 keeps its bits


def _linked(context: TaskContext, core: Box, ids: np.ndarray) -> Linked | None:
    """Link the neighbours in a chunk that have the same id, and are not masked."""
    if not ids.max():
        return None
    pixels = context.source.open().read(core, get_backend(context.device))
    ids = ids if pixels.valid is None else ids * pixels.valid
    return Linked(pixels.values, ids, context.image.ndim) if pixels.valid is None or ids.max() else None


def _send_ids(context: TaskContext, chunk: int, reduction: Reduction) -> None:
    """A task: rows of a patch and its id."""
    labels, stored = Labels(context, reduction), context.scratch.open(reduction.stage, chunk)
    patches = labels.collect(chunk, stored)[1:].astype(np.int64)
    rows = np.column_stack([patches, stored["ids"] if len(patches) else patches])
    _BY_PATCH.send(context, chunk, {"rows": (labels.firsts.searchsorted(patches, "right") - 1, rows)})


def _ids_of_slab(context: TaskContext, slab: int) -> np.ndarray:
    """Read the ids of a slab's patches, in order."""
    rows = _BY_PATCH.gather(context, "rows", slab, 2)
    ids = np.empty(len(rows), np.int64)
    ids[rows[:, 0] - rows[:, 0].min(initial=2**62)] = rows[:, 1]
    return ids


def _send_sums(context: TaskContext, slab: int, connected: Connected, buckets: int) -> None:
    """A task: rows of an id, this slab, the id's first patch here, and its pixels and their sums along y and x."""
    ids, heads, places = np.unique(_ids_of_slab(context, slab), return_index=True, return_inverse=True)
    sums = add_columns(places, len(ids), slab_sizes(context, connected.reduction, slab), (3, 3))
    rows = np.column_stack([ids, np.full(len(ids), slab), heads + connected.firsts[slab], *sums])
    mixed = (ids.view(np.uint64) // _IDS_TOGETHER * _GOLDEN >> np.uint64(32)).astype(np.int64)
    _BY_ID.send(context, slab, {"rows": (mixed % buckets, rows)})


def _send_firsts(context: TaskContext, bucket: int, sizes: Sizes) -> None:
    """A task: rows of an id and its first patch, which is 0 if the id is left out."""
    rows = _BY_ID.gather(context, "rows", bucket, 6)
    ids, places = np.unique(rows[:, 0], return_inverse=True)
    *sums, heads = add_columns(places, len(ids), [rows[:, column].copy() for column in (3, 4, 5, 2)], (3, 4))
    heads = heads * sizes.admit(context.image, *sums)
    _FIRSTS.send(context, bucket, {"rows": (rows[:, 1], np.column_stack([rows[:, 0], heads[places]]))})


def _rank(context: TaskContext, slab: int, firsts: np.ndarray) -> None:
    """A task: for each patch of a slab, the first patch of its id; and for a first patch, its place among those."""
    ids, first = _ids_of_slab(context, slab), int(firsts[slab])
    rows = _FIRSTS.gather(context, "rows", slab, 2)
    rows = rows[np.argsort(rows[:, 0])]
    heads = rows[rows[:, 0].searchsorted(ids), 1]
    is_head = heads == np.arange(first, first + len(ids))
    store_ranks(context, _RANKS, slab, first, is_head, heads, ids=ids[is_head])
