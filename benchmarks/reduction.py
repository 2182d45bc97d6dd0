"""The reduction alone, on synthetic faces of a 100-gigapixel slide."""

import multiprocessing
import resource
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.dataset

from benchmarks.common import Row
from pipeline.cluster.executor import ThreadExecutor
from pipeline.config.input import Selection
from pipeline.config.schema import MeanShiftConfig
from pipeline.merge.slabs import Stripes
from pipeline.plan import Plan
from pipeline.plan.regions import make_region_spec
from pipeline.results.layers import REGIONS
from pipeline.sources.image import Image
from pipeline.sources.raster import array_raster
from pipeline.sources.scaling import Scaling
from pipeline.stages.regions import reduce
from pipeline.stages.runner import StageRunner, TaskContext

CHUNK = 4096
PER_FACE = CHUNK // 9


def _runner(folder: Path, chunks: int) -> StageRunner:
    image = Image(array_raster("a benchmark", np.zeros((2, 2, 3), np.uint8), "yxc"), Selection())
    info = replace(image.info, shape=(1, chunks * CHUNK, chunks * CHUNK))
    scaling = Scaling("luv", None)
    plan = Plan(info, scaling, make_region_spec(info, scaling, MeanShiftConfig()), (1, CHUNK, CHUNK))
    return StageRunner(ThreadExecutor(), image, folder, plan)


def _write_faces(context: TaskContext, index: int) -> None:
    """A fragment of one pixel for every 9 pixels of each face, each linked to the fragment across from it."""
    assert context.plan.region_spec is not None
    _, top, left = context.plan.chunks.box(index).start
    width = context.plan.image.shape[2]
    along = 9 * np.minimum(np.arange(CHUNK) // 9, PER_FACE - 1) + 1
    places = {"first_1": (0, along), "last_1": (CHUNK - 1, along), "first_2": (along, 0), "last_2": (along, CHUNK - 1)}
    faces = {name: (top + y) * width + left + x for name, (y, x) in places.items()}
    firsts = np.unique(list(faces.values()))
    sums = np.ones((len(firsts), context.plan.region_spec.layout.width), np.int64)
    packed = faces | {"by_stripe": Stripes.of(context.plan.region_spec).count(firsts)}
    context.scratch.write("segment", index, {"firsts": firsts, "sums": sums, **packed}, packed)


def _reduce(folder: Path, chunks: int) -> tuple[int, dict[str, float], float, int]:
    runner = _runner(folder, chunks)
    started = time.perf_counter()
    regions = reduce(runner)
    return (
        regions,
        runner.seconds,
        time.perf_counter() - started,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    )


def rows(_: Path, chunks: int = 78) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        context = _runner(Path(name), chunks).context
        for _index in ThreadExecutor(4).map("faces", _write_faces, context, range(chunks**2)):
            pass
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            regions, stages, seconds, peak = pool.submit(_reduce, Path(name), chunks).result()
        fragments = 4 * PER_FACE * chunks**2
        sizes = pyarrow.dataset.dataset(REGIONS.table_path(Path(name))).to_table(columns=["size"])["size"].to_numpy()
        if regions != fragments - 2 * PER_FACE * chunks * (chunks - 1) or (len(sizes), sizes.sum()) != (
            regions,
            fragments,
        ):
            raise AssertionError("the reduction lost or invented fragments")
    each = ", ".join(f"{stage} {time:.1f}" for stage, time in stages.items())
    gigapixels = (chunks * CHUNK) ** 2 / 1e9
    name = f"reduction with the table, {gigapixels:.0f} gigapixels, {fragments / 1e6:.0f} million fragments"
    yield Row(name, f"{seconds:.1f} s ({each}), {peak / 1e9:.1f} GB", "60 s and 4 GB", seconds < 60 and peak < 4e9)
