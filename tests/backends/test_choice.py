"""Which device a call takes, and what it says of a GPU that it cannot use."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.util import find_spec, module_from_spec

import numpy as np
import pytest

from pipeline import UserError, backends, kernel_matrix, nearest_centers, segment
from pipeline.backends import get_backend, gpu
from pipeline.backends.gpu.runtime import Program
from pipeline.base.device import DeviceMemoryError, UnavailableError
from pipeline.base.errors import SetupError
from pipeline.cli import main
from tests.backends.fake_cupy import CUDARuntimeError, FakeCupy, OutOfMemoryError
from tests.conftest import open_backend
from tests.support.images import patches

IMAGE = patches(np.random.default_rng(0), (20, 24), 3)
POINTS = np.random.default_rng(0).integers(0, 9, (50, 7)).astype(np.float32)


@pytest.fixture
def opencl():
    return open_backend("opencl").runtime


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


@pytest.fixture
def cupy(opencl, monkeypatch):
    """A process that has opened no device, whose CuPy is the stand-in, and that finds no OpenCL device."""
    for name in ("_choose", "_open"):
        monkeypatch.setattr(backends, name, cache(getattr(backends, name).__wrapped__))
    monkeypatch.setattr("pipeline.backends.gpu.opencl.list_devices", lambda gpu_only: [])
    fake, source = FakeCupy(opencl), Program.source
    monkeypatch.setitem(sys.modules, "cupy", fake)
    monkeypatch.setattr(
        Program, "source", lambda self, language, **more: self if language == "cuda" else source(self, language, **more)
    )
    spec = find_spec("pipeline.backends.gpu.cuda")
    spec.loader.exec_module(cuda := module_from_spec(spec))
    monkeypatch.setitem(sys.modules, spec.name, cuda)
    monkeypatch.setattr(gpu, "cuda", cuda, raising=False)
    return fake


def test_auto_gives_no_reason_on_a_machine_with_no_sign_of_a_gpu(machine):
    device = get_backend("auto").device
    assert (device.kind, device.reason) == ("cpu", "")


def test_auto_names_the_extra_where_there_is_a_driver_but_no_cupy(machine):
    (machine / "nvidia-smi").touch(0o755)
    device = get_backend("auto").device
    assert device.kind == "cpu"
    assert "CuPy is missing" in device.reason
    assert device.reason.endswith("install the cuda12 or cuda13 extra")


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        (
            {"capability": (7, 0)},
            "CUDA 13.0 cannot compile for GPU 0 (compute capability 7.0): install the cuda12 extra",
        ),
        ({"capability": (12, 0), "nvrtc_version": (12, 4), "targets": (50, 90)}, "install the newest cuda13 extra"),
        ({"capability": (3, 5), "nvrtc_version": (12, 4), "targets": (50, 90)}, "set compute.device to opencl"),
        ({"status_of_driver": 35, "driver_version": 12020}, "update it, or install the cuda12 extra"),
        ({"status_of_context": 46}, "GPU 0 is busy: a GPU in exclusive mode takes one process"),
        ({"status_of_context": 2}, "GPU 0 cannot be opened (CUDA status 2)"),
    ],
)
def test_auto_doctor_and_a_named_device_say_why_a_gpu_is_unusable(cupy, capsys, facts, message):
    vars(cupy).update(facts)
    device = get_backend("auto").device
    assert device.kind == "cpu"
    assert message in device.reason
    with pytest.raises(UserError) as refusal:
        get_backend("cuda")
    assert str(refusal.value) == f"compute.device is cuda, but {device.reason}"
    assert main(["doctor"]) == 0
    assert f"cuda: {device.reason}" in capsys.readouterr().out.splitlines()


def test_cupy_without_a_driver_gives_no_reason(cupy, monkeypatch, tmp_path):
    cupy.status_of_driver, cupy.driver_version = 35, 0
    monkeypatch.setenv("PATH", str(tmp_path))
    device = get_backend("auto").device
    assert (device.kind, device.reason) == ("cpu", "")


def test_a_missing_nvrtc_names_the_extras(cupy):
    def fail():
        raise RuntimeError("libnvrtc.so.13 was not found\nin these folders")

    cupy.cuda.nvrtc.getVersion = fail
    reason = "CuPy cannot load NVRTC (libnvrtc.so.13 was not found): install the cuda12 or cuda13 extra"
    assert get_backend("auto").device.reason == reason


@pytest.mark.parametrize("capability", [(7, 5), (12, 0), (12, 1)])
def test_a_supported_gpu_opens_without_compiling(cupy, capability):
    cupy.capability, cupy.RawModule = capability, None
    device = get_backend("auto").device
    assert (device.kind, device.reason) == ("cuda", "")


def test_a_busy_opencl_device_is_unavailable(opencl, monkeypatch):
    import pyopencl as cl

    def fail(devices):
        raise cl.RuntimeError("DEVICE_NOT_AVAILABLE")

    monkeypatch.setattr(cl, "Context", fail)
    with pytest.raises(UnavailableError, match=r"is busy, or cannot be opened \(DEVICE_NOT_AVAILABLE\)"):
        type(opencl)(gpu_only=False)


def test_an_opencl_driver_that_cannot_compile_is_named_with_its_complaint(opencl, monkeypatch):
    monkeypatch.setattr(opencl, "_kernels", {})
    monkeypatch.setattr(opencl, "_modules", {})
    monkeypatch.setattr(Program, "source", lambda *_, **__: "#error unknown target CPU")
    with pytest.raises(SetupError, match=r"cannot compile the kernels \(.*unknown target CPU.*\): update") as refusal:
        segment(IMAGE, channel_axis=-1, device="opencl")
    assert opencl.device.name in str(refusal.value)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (OutOfMemoryError(), DeviceMemoryError),
        (CUDARuntimeError(2), DeviceMemoryError),
        (CUDARuntimeError(700), CUDARuntimeError),
        (MemoryError(), MemoryError),
    ],
)
def test_only_cudas_own_lack_of_memory_is_a_device_memory_error(cupy, error, expected):
    with pytest.raises(expected), get_backend("cuda").stream():
        raise error


def call_all(wrap, device):
    return [
        segment(wrap(IMAGE), 3, 6.5, 1, channel_axis=-1, chunk=16, device=device),
        *nearest_centers(wrap(POINTS), POINTS[:4], device),
        kernel_matrix(wrap(POINTS), wrap(POINTS[:4]), "linear", device=device),
    ]


def test_calls_use_the_current_gpu_in_every_thread_and_open_no_other(cupy):
    cupy.set_device(1)
    assert all(map(np.array_equal, call_all(np.asarray, "auto"), call_all(np.asarray, "cpu")))
    assert (set(cupy.launches), cupy.contexts, cupy.gpu) == ({1}, {1}, 1)


@pytest.mark.parametrize(("current", "other", "device"), [(0, 1, "cuda"), (1, 0, "cuda"), (0, 1, "cpu")])
def test_calls_use_the_gpu_of_their_array_and_return_there(cupy, current, other, device):
    def on_other(array):
        with cupy.cuda.Device(other):
            return cupy.asarray(array)

    cupy.set_device(current)
    found = call_all(on_other, device)
    assert (set(cupy.launches), cupy.gpu) == ({other} if device == "cuda" else set(), current)
    assert {array.device.id for array in found} == {other}
    cupy.set_device(other)
    assert all(map(np.array_equal, [array.get() for array in found], call_all(np.asarray, "cpu")))


def test_a_runs_back_end_stays_on_the_first_gpu_and_restores_the_current_one(cupy):
    def round_trip():
        with (backend := get_backend("cuda")).stream():
            buffer = backend.to_device(POINTS)
            assert np.array_equal(backend.to_host(buffer), POINTS)
        return buffer.memory.device.id, cupy.gpu

    with cupy.cuda.Device(1), ThreadPoolExecutor(1) as pool:
        assert (round_trip(), pool.submit(round_trip).result()) == ((0, 1), (0, 0))


def test_calls_on_the_last_real_gpu_return_there():
    open_backend("cuda")
    import cupy

    last = cupy.cuda.Device(cupy.cuda.runtime.getDeviceCount() - 1)

    def on_last(array):
        with last:
            return cupy.asarray(array)

    found, expected = call_all(on_last, "cuda"), call_all(np.asarray, "cpu")
    assert ({array.device.id for array in found}, cupy.cuda.runtime.getDevice()) == ({last.id}, 0)
    with last:
        assert all(map(np.array_equal, [array.get() for array in found], expected))
        assert all(map(np.array_equal, call_all(np.asarray, "cuda"), expected))
