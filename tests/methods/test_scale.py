"""Memory stays within the plan, and sizes near the limits give right labels or a quick refusal."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import shapely
import zarr

import pipeline
from pipeline.base.device import DeviceMemoryError
from pipeline.cli import main
from pipeline.labels import paint
from pipeline.labels.connect import root_maps, roots
from pipeline.runs import one as run_module
from pipeline.tasks import sizing
from tests.conftest import open_backend
from tests.support.images import holes, patches
from tests.support.learning_runs import learning_config
from tests.support.runs import config_for, contents, environment, run_on, save, table_of

# It says how much memory its workers have, and prints the process's peak. `ru_maxrss` would include its parent's.
MEASURED = """
import os, sys
os.environ["SLURM_MEM_PER_NODE"] = sys.argv[2]
from pipeline.cli import main
assert main(["run", sys.argv[1], "--dry-run"]) == main(["run", sys.argv[1]]) == 0
print(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.slow
def test_noise_with_no_least_size_stays_within_the_plan_and_the_workers_memory(tmp_path):
    noise, settings = np.random.default_rng(0).integers(0, 256, (1500, 1500, 3), np.uint8), {"min_size": 1}
    run_on(noise[:40, :40], tmp_path / "warm", meanshift=settings, compute={"chunk": 32})  # compiling takes memory too
    config = config_for(save(tmp_path / "a.tif", noise), tmp_path / "out", meanshift=settings, compute={"threads": 4})
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    line = [sys.executable, "-c", MEASURED, tmp_path / "config.yaml", "1000"]
    said = subprocess.run(line, env=environment(), capture_output=True, text=True, check=True).stdout
    planned = float(re.search(r"memory: about ([\d,.]+) MB", said)[1].replace(",", "")) * 1e6
    peak = int(re.search(r"VmHWM:\s*(\d+) kB", said)[1]) * 1024
    assert pipeline.Result(tmp_path / "out").summary["regions"] > 2_000_000
    assert planned / 2 < peak <= planned <= 1000 * 2**20


def test_labels_past_pixel_2_to_the_32(tmp_path):
    patch, side, corner = patches(np.random.default_rng(0), (60, 80), 1)[..., 0], 66_000, 65_500
    image = zarr.create_array(tmp_path / "a.zarr", shape=(side, side), chunks=(512, 512), dtype="u1")
    places = [np.s_[at : at + 60, at : at + 80] for at in (0, corner)]  # the second lies on a corner of four chunks
    for place in places:
        image[place] = patch
    outline = shapely.MultiPolygon([shapely.box(at, at, at + 80, at + 60) for at in (0, corner)])
    (tmp_path / "mask.geojson").write_text(shapely.to_geojson(outline))
    sections = {"features": {"space": "raw"}, "meanshift": {"spatial_radius": 2, "min_size": 5}}
    mask, compute = str(tmp_path / "mask.geojson"), {"chunk": 2048}
    result = pipeline.run(config_for(tmp_path / "a.zarr", tmp_path / "out", mask=mask, compute=compute, **sections))
    small = run_on(patch[..., None], tmp_path / "small", **sections)
    labels, count, table = small.regions[:], small.summary["regions"], table_of(result)
    assert corner * side > 2**32 and result.summary["regions"] == 2 * count
    assert np.array_equal(result.regions[places[0]], labels) and np.array_equal(
        result.regions[places[1]], labels + count
    )
    assert np.array_equal(table["max_y"][count:], table_of(small)["max_y"] + corner)
    assert np.array_equal(table["mean_0"][count:], table["mean_0"][:count])


@pytest.mark.parametrize("options", [[], ["--dry-run"]])
def test_too_many_chunks_are_refused_before_a_cluster_starts(tmp_path, capsys, monkeypatch, options):
    monkeypatch.setattr(run_module, "start_cluster", lambda *_: pytest.fail("a cluster was started"))
    zarr.create_array(tmp_path / "a.zarr", shape=(2**20, 2**20), chunks=(512, 512), dtype="u1")
    config = config_for(tmp_path / "a.zarr", tmp_path / "out", features={"space": "raw"}, compute={"chunk": 16})
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    assert main(["run", str(tmp_path / "config.yaml"), *options]) == 2
    assert "4,294,967,296 chunks, past the limit of 2,097,152: raise compute.chunk" in capsys.readouterr().err


@pytest.mark.parametrize("shape", [(90, 100), (36, 40, 50)])
def test_a_merge_in_many_small_steps_equals_one_in_a_single_step(tmp_path, monkeypatch, shape):
    rng = np.random.default_rng(0)
    image = patches(rng, shape, 1, low=1, count=30) * holes(rng, shape)[..., None]
    sections = {"input": {"nodata": 0}, "meanshift": {"spatial_radius": 2, "min_size": 3}}
    whole = run_on(image, tmp_path / "whole", compute={"chunk": 100}, **sections)
    for module, name, value in ((sizing, "_MOST_SUMS", 100), (root_maps, "_SECTION", 3), (roots, "_PAIRS_AT_ONCE", 2)):
        monkeypatch.setattr(module, name, value)
    cut = run_on(image, tmp_path / "cut", compute={"chunk": 16}, **sections)
    assert np.array_equal(cut.regions[:], whole.regions[:])
    assert cut.table.to_table().equals(whole.table.to_table())


def test_every_stage_after_mean_shift_copes_with_a_device_that_is_short_of_memory(tmp_path, monkeypatch):
    backend, image = open_backend("opencl"), patches(np.random.default_rng(0), (64, 80), 2, "u2", 0, 4000)
    marks = save(tmp_path / "marks.tif", np.uint8(1) + (image[..., :1] > 2000))
    stages = {"kmeans": {"clusters": 3, "max_iter": 3}, "svm": {"annotations": str(marks), "samples": 50}}
    config = learning_config(save(tmp_path / "a.tif", image), tmp_path / "a", compute={"device": "opencl"}, **stages)
    expected, features = contents(pipeline.run(config).path), backend.features

    def short(*_):
        raise DeviceMemoryError("it does not fit")

    monkeypatch.setattr(
        backend, "features", lambda pixels, *rest: (short if pixels.values.size > 3000 else features)(pixels, *rest)
    )
    assert contents(pipeline.run(config, overwrite=True).path) == expected
    monkeypatch.undo()
    whole = contents(run_on(image, tmp_path / "whole", compute={"device": "opencl"}).path)
    monkeypatch.setattr(backend, "pack", short)
    assert contents(run_on(image, tmp_path / "short", compute={"device": "opencl"}).path) == whole


def test_a_shard_whose_chunks_are_all_masked_is_not_painted(tmp_path, monkeypatch, on_threads):
    painted, encode = [], paint._encode_shard
    monkeypatch.setattr(paint, "_encode_shard", lambda *given: painted.append(given[2]) or encode(*given))
    image = np.zeros((4, 9000, 1), np.uint8)
    image[:, 5000:5100] = 200
    sections = {"meanshift": {"spatial_radius": 1}, "output": {"filtered": True}, "compute": {"chunk": 4096}}
    result = run_on(image, tmp_path, input={"nodata": 0}, **sections)
    assert painted == [1, 1] and np.array_equal(result.regions[:], image[..., 0] // 200)
    assert np.array_equal(np.squeeze(result.filtered[:]), image[..., 0])
