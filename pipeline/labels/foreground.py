"""Foregrounds: the pixels of some classes, of some clusters or within a threshold, as `instances.of` names them.

A step's outcome is a `Foreground`, which tasks then ask for any window. To fill its holes takes three stages:

1. holes  each chunk: the fragments of the background
2. the reduction, as for regions
3. holes  each slab: which patches of background do not reach the image's edge
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from pipeline.algorithms.backend import ChunkBoxes
from pipeline.algorithms.features import FeatureMap, Pixels, otsu
from pipeline.algorithms.splitting import SplitRule, instance_links
from pipeline.algorithms.sums import SumLayout
from pipeline.backends import get_backend
from pipeline.base.errors import UserError
from pipeline.base.geometry import Box
from pipeline.config.instances import Bounds, Cluster
from pipeline.config.instances import Foreground as Setting
from pipeline.labels.connect import SumsTable, connect
from pipeline.labels.connect.roots import Reduction
from pipeline.labels.paint import Painted
from pipeline.labels.runs import Lookup, OpenChunks, by_label, read_painted, read_relabelled
from pipeline.results.layers import CLASSES, CLUSTERS
from pipeline.results.omezarr import LayerReader
from pipeline.results.table import Table, read_part
from pipeline.sources.image import Image
from pipeline.sources.masks import within_bounds
from pipeline.sources.survey import survey_values
from pipeline.store.files import INTERIM, StoredFile
from pipeline.tasks import Setup, Step
from pipeline.tasks.runner import StageRunner, TaskContext
from pipeline.tasks.sizing import Stripes

# For a window, it gives the foreground as (z, y, x) of bool, and the window's pixels if it had to read them.
Foreground = Callable[[TaskContext, Box], tuple[np.ndarray, Pixels | None]]

_HOLES = "holes"  # the stage
_NO_VALUES = FeatureMap("raw", 1, 1, 1)  # the background's pixels are not measured


def foreground_steps(setup: Setup, key: str, setting: Setting) -> list[Step]:
    """Give the steps for the `setting` of a config key, such as `instances.of`. The last one has the key's name."""
    if isinstance(setting, Bounds):
        channel = setup.image.channel_index(f"{key}.channel", setting.channel)
        return [Step(key, partial(_of_threshold, image=setup.image, channel=channel, bounds=setting, key=key))]
    if isinstance(setting, Cluster):
        return [Step(key, partial(_of_categories, values=setting.clusters), (f"{CLUSTERS.name}.layer",))]
    wanted = setting if isinstance(setting, tuple) else (setting,)
    named = Step(f"{key} classes", partial(_class_values, wanted=wanted, key=key), ("sample",), is_check=True)
    return [named, Step(key, _of_categories, (f"{CLASSES.name}.layer", named.name))]


def _class_values(_: StageRunner, sample: Any, wanted: Sequence[str | int], key: str) -> list[int]:
    """Look up the classes that a key gives by name or by number, among those of a sample or a model."""
    values = dict(zip(sample.classes, sample.values.tolist(), strict=True))
    for each in wanted:
        if str(each) not in values and each not in values.values():
            listed = ", ".join(name if name == str(value) else f"{name} ({value})" for name, value in values.items())
            raise UserError(f"{key} is {each!r}, but the classes are {listed}")
    return [values[str(each)] if str(each) in values else int(each) for each in wanted]


def _of_categories(_: StageRunner, painted: Painted, values: Sequence[int]) -> Foreground:
    return partial(_among, labels=painted.reader, values=values)


def _among(_: TaskContext, window: Box, labels: LayerReader, values: Sequence[int]) -> tuple[np.ndarray, None]:
    stored = labels.read(window)
    return reduce(np.logical_or, (stored == value for value in values)), None


def _of_threshold(runner: StageRunner, image: Image, channel: int, bounds: Bounds, key: str) -> Foreground:
    """Settle a bound that is `auto`, and note it for run.json."""
    limits = {"above": bounds.above, "below": bounds.below}
    if "auto" in limits.values():
        sides = dict(zip(limits, otsu(survey_values(image, channel)), strict=True))
        limits = {name: sides[name] if limit == "auto" else limit for name, limit in limits.items()}
        runner.entries.setdefault("thresholds", {})[key] = limits["above" if bounds.above == "auto" else "below"]
    return Within(channel, bounds.model_copy(update=limits))


@dataclass(frozen=True)
class Within:
    """The `Foreground` of the pixels whose channel is within some bounds."""

    channel: int
    bounds: Bounds

    def __call__(self, context: TaskContext, window: Box) -> tuple[np.ndarray, Pixels | None]:
        image, backend = context.source.open(), get_backend(context.device)
        selected = None if image.is_quicker_alone(self.channel) else image.read(window, backend)
        if selected and self.channel in image.channels:
            own = Pixels(selected.values[..., [image.channels.index(self.channel)]], selected.valid)
        else:
            own = image.read_masked(window.shift(image.crop.start), [self.channel], selected)
        return within_bounds(self.bounds, own), selected

    @property
    def in_float32(self) -> list[float]:
        """The lower and the upper bound, as they are compared with float32."""
        ends = (self.bounds.above, -np.inf), (self.bounds.below, np.inf)
        with np.errstate(over="ignore"):
            return [float(np.float32(default if bound is None else bound)) for bound, default in ends]


def fill_holes(runner: StageRunner, foreground: Foreground) -> Foreground:
    """A step: add to a foreground all that it encloses, however large. Masked pixels stay out."""
    ndim = runner.context.image.ndim
    layout = SumLayout.choose(ndim, np.dtype(np.uint8), _NO_VALUES)
    reduction = Reduction(_HOLES, ndim, layout, Stripes.of(layout.width, 1))
    table = SumsTable(f"{INTERIM}/{_HOLES}", partial(_enclosed, layout=layout, image=runner.context.image.shape))
    patches = connect(runner, reduction, partial(_label_background, reduction=reduction, of=foreground), [table])
    key, parts = reduction.key("enclosed"), Table(runner.files, table.key).parts
    runner.complete(_HOLES, partial(_store_enclosed, parts=parts, firsts=patches.firsts, key=key), len(parts), key=key)
    is_hole = Lookup(key, "enclosed", "uint8", patches.firsts)
    holes = partial(read_relabelled, open_chunks=patches.open_chunks, relabel=is_hole.take, dtype=is_hole.dtype)
    return partial(_with_holes, foreground=foreground, holes=holes)


def _label_background(context: TaskContext, index: int, reduction: Reduction, of: Foreground) -> None:
    """A task: the fragments of one chunk's background."""
    core, rule = context.chunks.box(index), SplitRule(context.image.ndim)
    window = core.grow(rule.halo) & Box.of(context.image.shape)
    background, inner = ~of(context, window)[0], core.within(window)
    backend = get_backend("cpu")
    pixels = Pixels(np.zeros((*core.shape, 1), np.uint8), np.ascontiguousarray(background[inner.slices]))
    values = backend.features(pixels, _NO_VALUES)
    links, boxes = instance_links(rule, background, inner), ChunkBoxes(context.image.shape, core, core, core)
    reduction.store(context, index, backend.label(values, values.values, links, boxes, reduction.layout))


def _enclosed(_: np.ndarray, sums: np.ndarray, layout: SumLayout, image: Sequence[int]) -> dict[str, np.ndarray]:
    """Mark the patches whose bounding box keeps off the image's edge."""
    lowest, highest = sums[layout.lowest_at : layout.highest_at], sums[layout.highest_at :]
    last = np.array(image[-layout.ndim :])[:, None] - 1
    return {"enclosed": ((lowest > 0) & (highest < last)).all(axis=0).astype(np.uint8)}


def _store_enclosed(context: TaskContext, slab: int, parts: list[StoredFile], firsts: np.ndarray, key: str) -> None:
    """A task: one slab's marks by label."""
    context.scratch.write(key, slab, {"enclosed": by_label(int(firsts[slab]), read_part(parts[slab])["enclosed"])})


def _with_holes(
    context: TaskContext, window: Box, foreground: Foreground, holes: OpenChunks
) -> tuple[np.ndarray, Pixels | None]:
    found, pixels = foreground(context, window)
    enclosed = read_painted(context, window, holes)(window)[0] != 0
    if not enclosed.any():
        return found, pixels
    pixels = pixels or context.source.open().read(window)
    return found | (enclosed if pixels.valid is None else enclosed & pixels.valid), pixels
