"""Which device `auto` takes, and what it says of a GPU that it cannot use."""

import sys
from functools import cache

import pytest

from pipeline import backends
from pipeline.backends import get_backend


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A process that has opened no device, with no GPU library. Returns the only folder on its PATH."""
    for name in ("_choose", "_open"):
        monkeypatch.setattr(backends, name, cache(getattr(backends, name).__wrapped__))
    for name in ("cuda", "opencl"):
        monkeypatch.delitem(sys.modules, f"pipeline.backends.gpu.{name}", raising=False)
    for name in ("cupy", "pyopencl"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setenv("PATH", str(tmp_path))
    return tmp_path


def test_auto_gives_no_reason_on_a_machine_with_no_sign_of_a_gpu(machine):
    device = get_backend("auto").device
    assert (device.kind, device.reason) == ("cpu", "")


def test_auto_names_the_extra_where_there_is_a_driver_but_no_cupy(machine):
    (machine / "nvidia-smi").touch(0o755)
    device = get_backend("auto").device
    assert device.kind == "cpu"
    assert "CuPy is missing" in device.reason
    assert device.reason.endswith("install the cuda12 or cuda13 extra")
