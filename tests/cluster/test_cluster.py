"""Workers, their devices, and their ports."""

import errno
import os
import shutil
import socket
import subprocess
import sys
import urllib.request
from collections import Counter

import dask
import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster, Scheduler, Security

from pipeline.base.device import Device, Hardware
from pipeline.base.errors import UserError
from pipeline.cluster import dask_executor
from pipeline.cluster.start import start_cluster
from pipeline.config.compute import ClusterConfig, ComputeConfig
from pipeline.config.input import Selection
from pipeline.config.schema import MeanShiftConfig
from pipeline.labels.connect.roots import Reduction
from pipeline.methods.meanshift.settings import make_region_spec
from pipeline.sources.image import Image
from pipeline.sources.raster import array_raster
from pipeline.sources.survey.scaling import Scaling
from pipeline.tasks.sizing import Cost, Costs, choose_chunk
from tests.conftest import open_backend
from tests.support.images import patches
from tests.support.runs import environment, run_on

GIB = 2**30
IMAGE = patches(np.random.default_rng(0), (64, 80), 3)


def listening():
    family = psutil.Process(), *psutil.Process().children(recursive=True)
    ours = [member for member in family if member.name().startswith(("python", "pytest", "pt_main", "[pytest"))]
    return {found.laddr for member in ours for found in member.net_connections() if found.status == "LISTEN"}


def chunk_for(shape, gpu_memory, host_memory, tile):
    info = Image(array_raster("", np.broadcast_to(np.uint8(0), shape), "zyxc"[-len(shape) :]), Selection()).info
    costs = Costs(info, (Cost(make_region_spec(info, Scaling("raw", None), MeanShiftConfig())),))
    device = Device("cuda" if gpu_memory else "cpu", "", gpu_memory, 2)
    return choose_chunk("auto", costs, tile, Hardware(device, 16, host_memory)), costs, device


@pytest.mark.parametrize("shape", [(100_000, 100_000, 3), (2000, 4000, 4000, 1), (30_000, 30_000, 200)])
@pytest.mark.parametrize(("gpu_memory", "host_memory"), [(8 * GIB, 16 * GIB), (80 * GIB, 4 * GIB), (None, 8 * GIB)])
def test_the_automatic_chunk_fits_the_memories(shape, gpu_memory, host_memory):
    chunk, costs, device = chunk_for(shape, gpu_memory, host_memory, (1, 256, 256))
    assert 16 * costs.host_bytes(chunk, device) < host_memory
    assert gpu_memory is None or 2 * costs.device_bytes(chunk) < gpu_memory


def test_the_automatic_chunk_leaves_a_gpu_room_for_a_wide_halo():
    info = Image(array_raster("", np.broadcast_to(np.uint8(0), (2000, 4000, 4000)), "zyx"), Selection()).info
    costs, halo = Costs(info, (Cost(halo=(60, 200, 200)),)), (60, 200, 200)
    chunk = choose_chunk("auto", costs, (1, 256, 256), Hardware(Device("cuda", "", 8 * GIB, 2), 2, 512 * GIB))
    assert 2 * 38 * costs.pixels(chunk, halo) < 8 * GIB  # the detection takes up to 38 bytes a pixel


def test_many_channels_make_a_smaller_chunk_and_count_as_a_larger_image():
    def image(channels):
        return Image(array_raster("", np.broadcast_to(np.uint16(0), (65536, 65536, channels)), "yxc"), Selection())

    hardware = Hardware(Device("cuda", "", 80 * GIB, 1), 2, 128 * GIB)
    for channels, side, times in ((3, 4096, 1), (30, 2048, 10)):
        costs = Costs(image(channels).info, (Cost(halo=(0, 20, 20)),))
        assert choose_chunk("auto", costs, (1, 256, 256), hardware) == (1, side, side)
        assert image(channels).effort == times * 65536**2


def test_the_automatic_chunk_follows_the_sources_tiles():
    assert chunk_for((65536, 65536, 3), 80 * GIB, 128 * GIB, (1, 256, 256))[0] == (1, 4096, 4096)
    assert chunk_for((65536, 32768, 3), 80 * GIB, 128 * GIB, (1, 8, 32768))[0] == (1, 512, 32768)


def test_two_workers_have_their_gpus_need_credentials_and_listen_on_loopback(monkeypatch, nvml):
    if not shutil.which("nvidia-smi"):
        nvml([{}])  # as on a machine with a GPU, Dask's monitor then finds neither of these entries
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-ab,MIG-cd")
    before = listening()
    with start_cluster(ComputeConfig(), ClusterConfig(dashboard=None), 1) as executor:
        hardware = executor.hardware("auto")
        assert hardware.workers == 2
        assert hardware.device.reason  # the workers were given GPUs that they cannot use
        assert sorted(executor.client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values()) == ["GPU-ab", "MIG-cd"]
        opened = listening() - before
        assert len(opened) == 6  # the scheduler and each worker: tasks, and HTTP
        assert {address.ip for address in opened} == {"127.0.0.1"}
        address = executor.client.scheduler.address
        assert address.startswith("tls://")
        with pytest.raises(OSError, match=r"TLS|connect"):
            Client(address, security=Security.temporary(), timeout=1)
        with pytest.raises(OSError, match=r"(?i)connect|closed"):
            Client(address.replace("tls", "tcp"), timeout=1)
    assert listening() <= before


@pytest.mark.parametrize(("gpus", "visible"), [("mismatch", "0"), ([{}], "NoDevFiles"), ([{}], "GPU-ab"), ([{}], "3")])
def test_a_cluster_starts_where_dasks_gpu_monitor_fails_and_the_next_one_has_it_again(monkeypatch, nvml, gpus, visible):
    def metrics():
        with start_cluster(ComputeConfig(device="cpu"), ClusterConfig(dashboard=None), 1) as executor:
            assert executor.hardware("cpu").workers == 1
            [worker] = executor.client.cluster.scheduler.workers.values()
            return worker.metrics

    nvml(gpus)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert "gpu_memory_used" not in metrics()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("FAKE_NVML", '[{"free": 79}]')
    assert metrics()["gpu_memory_used"] == GIB


def test_a_caller_gets_no_log_lines_from_dask_and_its_numba_keeps_blas():
    code = """if True:
        import logging
        logging.basicConfig(level=logging.INFO, format="%(name)s")
        from pipeline.cluster.start import start_cluster
        from pipeline.config.compute import ClusterConfig, ComputeConfig
        with start_cluster(ComputeConfig(device="cpu"), ClusterConfig(dashboard="127.0.0.1:0"), 1) as executor:
            executor.hardware("cpu")
            executor.client.loop.asyncio_loop.create_future().set_exception(TimeoutError())  # as a stopping loop may
        assert logging.getLogger("distributed").level == logging.INFO
        import numba.np.arraymath
        assert numba.np.arraymath._HAVE_BLAS
    """
    done = subprocess.run([sys.executable, "-c", code], env=environment(), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "pipeline.cluster.scheduler\n")


def test_dask_keeps_its_files_in_a_folder_of_its_own_and_takes_no_locks(tmp_path, monkeypatch):
    locks = []
    monkeypatch.setattr("fcntl.flock", lambda *arguments: locks.append(arguments))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with (
        dask.config.set({"temporary-directory": str(tmp_path / "shared")}),
        start_cluster(ComputeConfig(device="cpu"), ClusterConfig(dashboard=None), 1) as executor,
    ):
        assert executor.hardware("cpu").workers == 1
    assert not locks
    assert not list(tmp_path.iterdir())


def test_one_worker_opens_only_http_on_loopback_and_a_port_in_use_is_not_fatal():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        before, dashboard = listening(), f"127.0.0.1:{taken.getsockname()[1]}"
        with start_cluster(ComputeConfig(device="cpu"), ClusterConfig(dashboard=dashboard), 1) as executor:
            assert executor.client.scheduler.address.startswith("inproc://")
            assert [address.ip for address in listening() - before] == ["127.0.0.1"] * 2


def test_each_task_runs_once_and_they_go_out_in_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(dask_executor, "SENT_AT_ONCE", 4)
    calls, sent, held, store, send = Counter(), [], [], Reduction.store, Client.map

    def storing(self, context, index, *rest):
        calls.update([index])
        store(self, context, index, *rest)

    def sending(client, call, items, key, **options):
        if key[0][0].startswith("segment"):
            sent.extend(items)
            held.append(len(sent) - calls.total())
        return send(client, call, items, key=key, **options)

    monkeypatch.setattr(Reduction, "store", storing)
    monkeypatch.setattr(Client, "map", sending)
    run_on(IMAGE, tmp_path, compute={"chunk": 16})
    assert calls == dict.fromkeys(range(20), 1)
    assert len(held) == 5
    assert max(held) <= 8


def test_an_external_scheduler_is_joined_and_left_running(tmp_path):
    expected = run_on(IMAGE, tmp_path / "local").regions[:]
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, processes=False, protocol="tcp", **loopback) as cluster, Client(cluster) as client:
        client.write_scheduler_file(tmp_path / "scheduler.json")
        for name, address in (("address", cluster.scheduler_address), ("file", str(tmp_path / "scheduler.json"))):
            result = run_on(IMAGE, tmp_path / name, cluster={"kind": "external", "address": address})
            assert np.array_equal(result.regions[:], expected)
        assert client.submit(abs, -1).result() == 1
    with pytest.raises(UserError, match=r"cluster\.address"):
        run_on(IMAGE, tmp_path / "gone", cluster={"kind": "external", "address": str(tmp_path / "absent.json")})


def test_the_performance_report_names_the_stages(tmp_path):
    run_on(IMAGE, tmp_path, cluster={"performance_report": str(tmp_path / "dask.html")})
    page = (tmp_path / "dask.html").read_text()
    assert all(
        f'"{stage}"' in page or f"&quot;{stage}&quot;" in page
        for stage in ("segment", "merge regions", "write regions")
    )


def test_a_performance_report_that_cannot_be_written_leaves_the_earlier_one(tmp_path, monkeypatch):
    async def report(*_, **__):
        return "<html>"

    def copy_a_part(source, target):
        target.write_text("<ht")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path = tmp_path / "dask.html"
    path.write_text("earlier")
    monkeypatch.setattr(Scheduler, "performance_report", report)
    monkeypatch.setattr(shutil, "copyfile", copy_a_part)
    cluster = ClusterConfig(dashboard=None, performance_report=str(path))
    with pytest.raises(OSError, match="No space"), start_cluster(ComputeConfig(device="cpu"), cluster, 1):
        pass
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "earlier")]


def test_importing_opens_no_gpu_and_leaves_the_slow_libraries_until_workers_start():
    code = "import sys, pipeline.cli; pipeline.run; slow = {'dask', 'numba', 'pyarrow'} & set(sys.modules); "
    code += "pipeline.segment; print(slow | {'cupy', 'pyopencl'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment(), text=True) == "set()\n"


def test_two_workers_on_one_cuda_gpu_give_one_workers_labels(tmp_path):
    open_backend("cuda")
    image = np.tile(IMAGE, (8, 8, 1))
    one, two = (run_on(image, tmp_path / str(n), compute={"device": "cuda", "workers": n, "chunk": 64}) for n in (1, 2))
    assert (two.summary["workers"], two.summary["device"]) == (2, "cuda")
    assert np.array_equal(one.regions[:], two.regions[:])


def test_workers_report_their_cuda_gpus_memory_and_use_to_the_dashboard():
    open_backend("cuda")
    with start_cluster(ComputeConfig(workers=2), ClusterConfig(dashboard="127.0.0.1:0"), 1) as executor:
        executor.hardware("cuda")
        workers = executor.client.scheduler_info()["workers"].values()
        assert all(
            {"gpu_memory_used", "gpu-memory-total", "gpu_utilization"} <= set(worker["metrics"]) for worker in workers
        )
        scheduler = executor.client.cluster.scheduler
        with urllib.request.urlopen(f"http://127.0.0.1:{scheduler.http_server.port}/{scheduler.token}/gpu") as page:
            assert page.status == 200
