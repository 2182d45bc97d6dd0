"""OpenCL devices that are small, or lack an extension."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

from pipeline.algorithms.features import FeatureMap
from pipeline.base.device import UnavailableError
from pipeline.base.errors import UserError
from pipeline.base.limits import MAX_FEATURE
from tests import oracles
from tests.backends.steps import check_filter, features_of, fragments_of, raw
from tests.conftest import open_backend
from tests.support.images import holes, patches


def test_an_opencl_device_without_fp64_does_rgb_and_refuses_the_rest_by_name(monkeypatch):
    backend, image = open_backend("opencl"), patches(np.random.default_rng(0), (4, 4), 3)
    monkeypatch.setattr(
        backend.runtime, "capabilities", dataclasses.replace(backend.runtime.capabilities, doubles=False)
    )
    rgb = FeatureMap("luv", 3, 64 / 6.5, MAX_FEATURE)
    assert np.array_equal(features_of(backend, image, rgb), oracles.luv_features(image, 6.5))
    with pytest.raises(UserError, match="lacks fp64") as refusal:
        features_of(backend, image, raw(3))
    assert backend.device.name in str(refusal.value)


def test_an_opencl_device_without_64_bit_atomics_is_refused_by_name(monkeypatch):
    opencl = pytest.importorskip("pipeline.backends.gpu.opencl")
    old = SimpleNamespace(name="An old card ", extensions="cl_khr_fp64 cl_khr_int64_base_atomics")
    monkeypatch.setattr(opencl, "list_devices", lambda gpu_only: [old])
    with pytest.raises(UnavailableError, match=r"An old card lacks 64-bit atomics \(cl_khr_int64_extended_atomics\)"):
        opencl.OpenClRuntime(gpu_only=False)


def test_opencl_keeps_within_a_small_devices_limits(monkeypatch):
    backend, rng = open_backend("opencl"), np.random.default_rng(0)
    small = dataclasses.replace(backend.runtime.capabilities, shared_bytes=32 * 1024, group_threads=64)
    monkeypatch.setattr(backend.runtime, "capabilities", small)
    programs, launch = set(), backend.runtime.launch
    monkeypatch.setattr(
        backend.runtime,
        "launch",
        lambda program, *rest, **named: programs.add(program) or launch(program, *rest, **named),
    )
    image, valid = patches(rng, (50, 70), 3, np.int32, 0, 800), holes(rng, (50, 70))
    check_filter(backend, image, valid, (5, 5))
    assert np.array_equal(fragments_of(backend, image, valid, 9)[0], oracles.regions(image.astype(int), valid, 32, 9))
    assert {program.threads for program in programs} == {64}
    assert 0 < max(program.shared_bytes for program in programs) < 32 * 1024
