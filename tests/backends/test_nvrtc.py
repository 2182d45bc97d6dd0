"""Every kernel compiles as CUDA. NVRTC needs no GPU, and a run on OpenCL says which programs there are."""

import dataclasses
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from importlib.resources import files

import numpy as np
import pytest
import tifffile

import cuda_kernels
import pipeline
from tests.conftest import open_backend
from tests.support.images import patches
from tests.support.learning_workload import exercise
from tests.support.runs import config_for, run_on

nvrtc = pytest.importorskip("cuda.bindings.nvrtc", reason="cuda-bindings is not installed")


def compile_cuda(source, architecture):
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"program.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, 1, [f"--gpu-architecture={architecture}".encode()])
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    cubin = b" " * nvrtc.nvrtcGetCUBINSize(program)[1]
    nvrtc.nvrtcGetCUBIN(program, cubin)
    return cubin


@pytest.mark.sampled
@pytest.mark.parametrize("architecture", ["sm_90", "sm_75"])
def test_every_kernel_compiles_for_cuda(monkeypatch, tmp_path, architecture):
    backend, programs = open_backend("opencl"), set()
    launch = backend.runtime.launch
    monkeypatch.setattr(
        backend.runtime,
        "launch",
        lambda program, *rest, **named: programs.add(program) or launch(program, *rest, **named),
    )
    rng = np.random.default_rng(0)
    pipeline.segment(patches(rng, (20, 20), 3), channel_axis=-1, device="opencl", scale=50)
    pipeline.segment(patches(rng, (20, 20), 3, "f4"), spatial_radius=33, channel_axis=-1, device="opencl")
    pipeline.segment(patches(rng, (8, 9, 10), 1, "u2")[..., 0], spatial_radius=2, device="opencl")

    exercise(backend)
    monkeypatch.setattr(backend.runtime, "capabilities", dataclasses.replace(backend.runtime.capabilities, halves=True))
    run_on(patches(rng, (20, 20), 3), tmp_path, compute={"device": "opencl"}, output={"filtered": True}, kmeans={})
    tifffile.imwrite(tmp_path / "a.tif", patches(rng, (20, 20), 3), tile=(16, 16), compression="jpeg")
    pipeline.run(config_for(tmp_path / "a.tif", tmp_path / "jpeg", compute={"device": "opencl"}))

    cells = {"instances": {"of": {"above": 100}}, "cells": {"grow": 2}, "compute": {"device": "opencl"}}
    run_on(
        patches(rng, (6, 9, 10), 1),
        tmp_path / "cells",
        input={"derive": {"half": "c0 / 2"}},
        measure={"channels": ["half"]},
        **cells,
    )

    nuclei = {"instances": {"detect": 0, "diameter": 6}, "compute": {"device": "opencl"}}
    run_on(patches(rng, (40, 40), 1), tmp_path / "nuclei", **nuclei)

    stained = {"instances": {"of": {"channel": "dab", "above": 0.1}}, "compute": {"device": "opencl"}}
    run_on(patches(rng, (20, 20), 3), tmp_path / "stained", input={"stains": "hdab"}, **stained)

    monkeypatch.setattr("pipeline.sources.readers.tiff_gpu._LEAST_DEFLATED", 1)
    planar = {"planarconfig": "separate", "compression": "zlib", "predictor": True, "photometric": "rgb"}
    tifffile.imwrite(tmp_path / "b.tif", patches(rng, (20, 20), 3).transpose(2, 0, 1), tile=(16, 16), **planar)
    tifffile.imwrite(tmp_path / "ids.tif", patches(rng, (10, 10), 1)[..., 0])
    (tmp_path / "z.geojson").write_text('{"type": "Polygon", "coordinates": [[[1, 1], [18, 2], [9, 18], [1, 1]]]}')
    given = {"instances": {"labels": str(tmp_path / "ids.tif")}, "zones": str(tmp_path / "z.geojson")}
    halved = {"input": {"pixel_size": 1, "resolution": "2um"}, "compute": {"device": "opencl"}}
    pipeline.run(config_for(tmp_path / "b.tif", tmp_path / "given", **given, **halved))

    sources = [path.name for path in files("cuda_kernels").iterdir() if path.name.endswith(".cu")]
    kernels = {name for source in sources for name in cuda_kernels.signatures(source)}
    # NVRTC exports symbols that crash PoCL's compiler, so it gets a process of its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        cubins = b"".join(pool.submit(compile_cuda, each.source("cuda"), architecture).result() for each in programs)
    assert {name for name in kernels if name.encode() not in cubins} == set()
