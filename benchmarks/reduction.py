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
from pipeline.merge.bands import Stripes
from pipeline.plan import Plan, Scaling, make_recipe
from pipeline.results.result import TABLE
from pipeline.results.scratch import Scratch
from pipeline.sources.image import Image
from pipeline.sources.raster import array_raster
from pipeline.stages.job import Job, Run
from pipeline.stages.regions import reduce

CHUNK = 4096
PER_FACE = CHUNK // 9


def _job(folder: Path, chunks: int) -> Job:
    image = Image(array_raster("a benchmark", np.zeros((2, 2, 3), np.uint8), "yxc"), Selection())
    info = replace(image.info, shape=(1, chunks * CHUNK, chunks * CHUNK))
    scaling = Scaling("luv", None)
    plan = Plan(info, scaling, make_recipe(info, scaling, MeanShiftConfig()), (1, CHUNK, CHUNK))
    return Job(image, plan, "cpu", Scratch(folder / "scratch"), folder)


def _write_faces(job: Job, index: int) -> None:
    """A part of one pixel for every 9 pixels of each face, each linked to the part across from it."""
    assert job.plan.recipe is not None
    _, top, left = job.plan.chunks.box(index).start
    width = job.plan.image.shape[2]
    along = 9 * np.minimum(np.arange(CHUNK) // 9, PER_FACE - 1) + 1
    places = {"first_1": (0, along), "last_1": (CHUNK - 1, along), "first_2": (along, 0), "last_2": (along, CHUNK - 1)}
    faces = {name: (top + y) * width + left + x for name, (y, x) in places.items()}
    firsts = np.unique(list(faces.values()))
    sums = np.ones((len(firsts), job.plan.recipe.layout.width), np.int64)
    packed = faces | {"by_stripe": Stripes.of(job.plan.recipe).count(firsts)}
    job.scratch.write("segment", index, {"firsts": firsts, "sums": sums, **packed}, packed)


def _reduce(folder: Path, chunks: int) -> tuple[int, dict[str, float], float, int]:
    run = Run(_job(folder, chunks), ThreadExecutor())
    started = time.perf_counter()
    regions = reduce(run)
    return (
        regions,
        run.seconds,
        time.perf_counter() - started,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    )


def rows(_: Path, chunks: int = 78) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        job = _job(Path(name), chunks)
        for _index in ThreadExecutor(4).map("faces", _write_faces, job, range(chunks**2)):
            pass
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            regions, stages, seconds, peak = pool.submit(_reduce, Path(name), chunks).result()
        parts = 4 * PER_FACE * chunks**2
        sizes = pyarrow.dataset.dataset(Path(name) / TABLE).to_table(columns=["size"])["size"].to_numpy()
        if regions != parts - 2 * PER_FACE * chunks * (chunks - 1) or (len(sizes), sizes.sum()) != (regions, parts):
            raise AssertionError("the reduction lost or invented parts")
    each = ", ".join(f"{stage} {time:.1f}" for stage, time in stages.items())
    name = f"reduction with the table, {(chunks * CHUNK) ** 2 / 1e9:.0f} gigapixels, {parts / 1e6:.0f} million parts"
    yield Row(name, f"{seconds:.1f} s ({each}), {peak / 1e9:.1f} GB", "60 s and 4 GB", seconds < 60 and peak < 4e9)
