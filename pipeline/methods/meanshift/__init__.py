"""Regions: by mean shift, or from an earlier result.

1. segment  each chunk: its fragments, their sums and its faces
2. the reduction, in `labels.connect`: the labels and their measurements
"""

from functools import partial

import numpy as np

from pipeline.algorithms.chunk import RegionSpec, segment_chunk
from pipeline.backends import get_backend
from pipeline.base.geometry import Box, Vec
from pipeline.base.redaction import logger_for
from pipeline.labels import LabelSet, Measured, measured_key
from pipeline.labels.connect import SumsTable, connect
from pipeline.labels.connect.roots import Reduction
from pipeline.labels.fragments import add_measured
from pipeline.labels.graph import sums_table
from pipeline.labels.paint import Painted, assembler, paint
from pipeline.methods.meanshift.reuse import reuse_regions
from pipeline.methods.meanshift.settings import make_region_spec
from pipeline.results.layers import FILTERED, HIERARCHY, REGIONS
from pipeline.results.omezarr import ReadBox
from pipeline.results.table import Table
from pipeline.sources.decoded import sharing_tiles
from pipeline.tasks import Setup, Step
from pipeline.tasks.runner import StageRunner, Task, TaskContext
from pipeline.tasks.sizing import Cost, Costs, Stripes

log = logger_for(__name__)

_STAGE = "segment"


def steps(setup: Setup) -> list[Step]:
    """Give the step `regions`, and that of the filtered image on request. For objects, the regions get a graph."""
    config, has_graph = setup.config, bool(setup.config.objects)
    assert config.meanshift is not None
    spec = make_region_spec(setup.info, setup.scaling, config.meanshift, has_graph)
    if config.regions_from:
        cost = Cost(halo=(0, 0, 0) if has_graph else None, has_graph=has_graph)
        return [Step(REGIONS.name, partial(reuse_regions, setup=setup, spec=spec), makes=REGIONS, cost=cost)]

    cost = Cost(spec, has_graph=has_graph)
    reduction = reduction_of(spec, has_graph)
    halo = Costs(setup.info, (cost,)).filter_halo
    segment = partial(_segment, spec=spec, reduction=reduction, halo=halo, keep_filtered=config.output.filtered)
    regions = Step(REGIONS.name, partial(_find, spec=spec, reduction=reduction, task=segment), makes=REGIONS, cost=cost)
    filtered = Step(f"{FILTERED.name}.layer", _paint_filtered, (REGIONS.name,), makes=FILTERED)
    return [regions, filtered] if config.output.filtered else [regions]


def reduction_of(spec: RegionSpec, has_graph: bool = False) -> Reduction:
    """Describe the reduction of mean shift's fragments."""
    stripes = Stripes.of(spec.layout.width, spec.meanshift.min_size)
    return Reduction(_STAGE, spec.meanshift.axes, spec.layout, stripes, has_graph)


def _find(runner: StageRunner, spec: RegionSpec, reduction: Reduction, task: Task) -> LabelSet:
    table = SumsTable(measured_key(runner, REGIONS), partial(_columns, spec=spec))
    tables = [table, sums_table(HIERARCHY, spec.layout)] if reduction.has_graph else [table]
    connected = connect(runner, reduction, task, tables)
    if not connected.count:
        log.warning("every pixel is masked, so there are no regions")
    measured = Measured(Table(runner.files, table.key), connected.tally, connected.largest)
    return LabelSet(REGIONS, connected.count, connected.open_chunks, lambda _: measured, connected)


def _columns(labels: np.ndarray, sums: np.ndarray, spec: RegionSpec) -> dict[str, np.ndarray]:
    return {"label": labels, **spec.layout.columns(sums, spec.features.steps_per_unit)}


def _segment(
    context: TaskContext, index: int, spec: RegionSpec, reduction: Reduction, halo: Vec, keep_filtered: bool
) -> None:
    """A task: the fragments of one chunk."""
    backend = get_backend(context.device)
    core = context.chunks.box(index)
    image = sharing_tiles(context.source.open(), core, halo, context.scratch.store, context.scratch.folder(_STAGE))
    read = partial(image.read, into=backend)
    fragments, filtered = segment_chunk(backend, spec, core, read, keep_filtered)
    add_measured(context, fragments, core, spec.layout)
    reduction.store(context, index, fragments, **({} if filtered is None else {"filtered": filtered}))


def _paint_filtered(runner: StageRunner, regions: LabelSet) -> Painted:
    assert regions.connected is not None
    return paint(runner, FILTERED, runner.context.image.dtype, _read_filtered, None, regions.connected.fragments)


def _read_filtered(context: TaskContext, block: Box) -> ReadBox:
    chunks = context.chunks
    stored = ((chunks.box(index), context.scratch.open(_STAGE, index)) for index in chunks.overlapping(block))
    pieces = ((box, piece["filtered"]) for box, piece in stored if "filtered" in piece)
    return assembler(block, context.image.channels, context.image.dtype, pieces)
