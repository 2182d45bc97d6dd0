"""The cores, memory and GPUs that a process may use, and their division among workers."""

import os
import resource
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from types import SimpleNamespace
from uuid import UUID

import dask.system
import psutil
import pytest

from pipeline.base import machine
from pipeline.base.device import OPENCL_DEVICE, Device, streams_for
from pipeline.cluster import gpus
from pipeline.cluster.gpus import cuda_gpus
from pipeline.cluster.resources import JobRequest, plan_workers
from pipeline.cluster.start import choose_launcher, is_host_bound
from pipeline.config import load_config
from pipeline.config.compute import ClusterConfig, ComputeConfig
from pipeline.runs.describe import describe_run
from tests.support.runs import ROOT, environment

GIB = 2**30
A, B, C = (f"GPU-{number}0000000" for number in range(3))
EXCLUSIVE = {"mode": 3}


@pytest.fixture(autouse=True)
def large_machine(monkeypatch, tmp_path, no_job):
    """32 cores and 256 GiB, with no cgroups, and with CuPy but no GPU."""
    monkeypatch.setattr(dask.system, "cpu_count", lambda: 32)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=256 * GIB))
    monkeypatch.setattr(machine, "_PROC", tmp_path)
    monkeypatch.setattr(
        gpus, "find_spec", lambda name: name == "cupy" or (name == "pynvml" and os.getenv("FAKE_NVML")) or None
    )
    monkeypatch.setattr(gpus.shutil, "which", lambda _: None)


def set_variables(monkeypatch, text):
    for setting in filter(None, text.split("; ")):
        monkeypatch.setenv(*setting.split("="))


def entries(slots, variable="CUDA_VISIBLE_DEVICES"):
    return [slot.environment.get(variable) for slot in slots]


@pytest.mark.parametrize(
    ("variables", "cores", "memory"),
    [
        ("", 32, 256),
        ("SLURM_CPUS_ON_NODE=4; SLURM_MEM_PER_NODE=8192", 4, 8),
        ("SLURM_CPUS_ON_NODE=4; SLURM_MEM_PER_NODE=0", 4, 256),
        ("SLURM_CPUS_ON_NODE=4; SLURM_MEM_PER_CPU=512", 4, 2),
        ("SLURM_CPUS_ON_NODE=4; SLURM_GPUS_ON_NODE=2; SLURM_MEM_PER_GPU=3072", 4, 6),
        ("PBS_JOBID=1.server; NCPUS=6; PBS_RESC_MEM=1073741824", 6, 1),
        ("PBS_JOBID=1.server; PBS_NUM_PPN=5", 5, 256),
        ("NCPUS=6", 32, 256),
        ("NSLOTS=3; SGE_HGR_m_mem_free=1.500G", 3, 1.5),
        ("NSLOTS=3; SGE_HGR_h_vmem=512.000M", 3, 0.5),
        ("LSB_DJOB_NUMPROC=7; LSB_CG_MEMLIMIT=0x80000000", 7, 2),
        ("NSLOTS=64; SLURM_MEM_PER_NODE=; LSB_CG_MEMLIMIT=none", 32, 256),
    ],
)
def test_cores_and_memory_are_what_the_scheduler_granted(monkeypatch, variables, cores, memory):
    set_variables(monkeypatch, variables)
    assert (machine.allowed_cores(), machine.allowed_memory()) == (cores, memory * GIB)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces it")
def test_a_ulimit_limits_the_memory():
    code = "from pipeline.base.machine import allowed_memory; print(allowed_memory())"
    limit = lambda: resource.setrlimit(resource.RLIMIT_RSS, (GIB, -1))  # noqa: E731
    assert int(subprocess.check_output([sys.executable, "-c", code], env=environment(), preexec_fn=limit)) == GIB


@pytest.mark.parametrize(
    ("groups", "mounts", "files"),
    [
        pytest.param(
            "0::/slurm/job_7/step_0/task_0",
            ["/ {}/v2 rw shared:4 - cgroup2 cgroup2 rw"],
            {
                "v2/slurm/memory.max": 64 * GIB,
                "v2/slurm/job_7/memory.max": GIB,
                "v2/slurm/job_7/cpu.max": "250000 100000",
                "v2/slurm/job_7/step_0/task_0/memory.max": "max",
                "v2/slurm/job_7/step_0/task_0/memory.low": 1000,
                "v2/slurm/job_7/step_0/task_0/cpu.max": "max 100000",
                "v2/slurm/job_8/memory.max": 1000,
            },
            id="version 2",
        ),
        pytest.param(
            "4:memory:/pbs/7/task\n2:cpu,cpuacct:/other/7\n0::/",
            ["/ {}/memory rw - cgroup cgroup rw,memory", "/ {}/cpu rw - cgroup cgroup rw,cpu,cpuacct"],
            {
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "memory/pbs/7/memory.limit_in_bytes": GIB,
                "cpu/other/cpu.cfs_quota_us": 300000,
                "cpu/other/cpu.cfs_period_us": 100000,
                "cpu/other/7/cpu.cfs_quota_us": -1,
                "cpu/other/7/cpu.cfs_period_us": 100000,
            },
            id="version 1",
        ),
        pytest.param(
            "0::/docker/abc/inner",
            ["/docker/abc {}/v2 rw - cgroup2 cgroup2 rw"],
            {"v2/cpu.max": "300000 100000", "v2/inner/memory.high": GIB},
            id="container",
        ),
    ],
)
def test_the_limits_of_nested_cgroups_apply(tmp_path, groups, mounts, files):
    lines = [f"30 20 0:30 {mount.format(tmp_path)}" for mount in ["/ /tmp rw - tmpfs  rw", *mounts]]
    for name, text in (files | {"cgroup": groups, "mountinfo": "\n".join(lines)}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert (machine.allowed_cores(), machine.allowed_memory()) == (3, GIB)


def test_a_node_uses_the_least_of_what_its_job_asked_for_and_was_granted(monkeypatch):
    job = JobRequest(cores=8, memory=4 * GIB, gpus=0)
    assert [(slot.threads, slot.memory) for slot in plan_workers(ComputeConfig(workers=2), False, job)] == [
        (4, 2 * GIB)
    ] * 2
    set_variables(monkeypatch, "SLURM_CPUS_ON_NODE=2; SLURM_MEM_PER_CPU=512")
    assert [(slot.threads, slot.memory) for slot in plan_workers(ComputeConfig(), False, job)] == [(2, GIB)]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", [A, B, C]),
        ("CUDA_VISIBLE_DEVICES=2,0", ["2", "0"]),
        ("CUDA_VISIBLE_DEVICES=GPU-ab, MIG-cd", ["GPU-ab", "MIG-cd"]),
        ("CUDA_VISIBLE_DEVICES=1,-1,2", ["1"]),
        ("CUDA_VISIBLE_DEVICES=", [None]),
        ("CUDA_VISIBLE_DEVICES=NoDevFiles", [None]),
        ("SGE_HGR_gpu=gpu2", [C]),
        ("SGE_HGR_gpu=2 1", [C, B]),
        (f"SGE_HGR_gpu_card={B}", [B]),
        ("SGE_HGR_gpu=gpu5 gpu6 gpu7", [A, B, C]),  # the others are hidden, so NVML counts from 0
        ("SGE_HGR_gpu=gpu2; CUDA_VISIBLE_DEVICES=0", ["0"]),
        ("PBS_GPUFILE=gpus", [B]),
    ],
)
def test_each_granted_gpu_gets_a_worker(monkeypatch, tmp_path, nvml, variables, expected):
    nvml([{}] * 3)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gpus").write_text("gpu07-gpu1\n")
    set_variables(monkeypatch, variables)
    slots = plan_workers(ComputeConfig(device="cuda"), large=False)
    assert entries(slots) == expected
    assert sum(slot.threads for slot in slots) == 32


@pytest.mark.parametrize(
    ("variables", "node"), [("SGE_HGR_gpu=gpu1", True), ("CUDA_VISIBLE_DEVICES=1", False), ("", False)]
)
def test_a_single_worker_gets_its_own_process_only_if_that_selects_its_gpu(monkeypatch, nvml, variables, node):
    nvml([{}] * 2)
    set_variables(monkeypatch, variables)
    assert (choose_launcher(ComputeConfig(workers=1), ClusterConfig(), large=False) is not None) == node


def test_a_job_takes_no_more_gpus_than_it_asked_for_if_the_scheduler_names_none(nvml):
    nvml([{"free": 5}, {"free": 80}, {"free": 40}])
    assert entries(plan_workers(ComputeConfig(), False, JobRequest(8, GIB, gpus=1))) == [B]
    [slot] = plan_workers(ComputeConfig(), False, JobRequest(8, GIB, gpus=0))
    assert slot.environment == {}
    assert "cluster.gpus" in slot.cpu_reason
    assert entries(plan_workers(ComputeConfig(device="cuda"), False, JobRequest(8, GIB, gpus=0))) == [A, B, C]


def test_free_memory_is_that_of_our_gpus_alone(monkeypatch, nvml):
    nvml([{"free": 1}, {"free": 80}, {"free": 20}])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,GPU-2,MIG-x")
    assert cuda_gpus() == {"1": 80 * GIB, "GPU-2": 20 * GIB, "MIG-x": 0}


@pytest.mark.parametrize(
    ("variables", "workers"),
    [
        ("", {"MIG-00": 1, "MIG-02": 2, "MIG-03": 1, B: 2}),
        ("CUDA_VISIBLE_DEVICES=0", {"MIG-00": 1, "MIG-02": 2, "MIG-03": 1}),
        ("CUDA_VISIBLE_DEVICES=MIG-02", {"MIG-02": 4}),
        ("SGE_HGR_gpu=gpu0", {"MIG-00": 1, "MIG-02": 2, "MIG-03": 1}),
    ],
)
def test_every_mig_slice_gets_workers_by_its_own_memory(monkeypatch, nvml, variables, workers):
    nvml([{"slices": [10, None, 39, 5]}, {}, {"slices": [None]}])
    set_variables(monkeypatch, variables)
    assert Counter(entries(plan_workers(ComputeConfig(), large=True))) == workers


@pytest.mark.parametrize(
    ("variables", "order", "workers"),
    [
        ("CUDA_VISIBLE_DEVICES=0", [2], {"0": 3}),
        ("CUDA_VISIBLE_DEVICES=2,1", [1, 0], {"2": 4, "1": 1}),
        ("CUDA_VISIBLE_DEVICES=0", [], {"0": 8}),
        ("CUDA_VISIBLE_DEVICES=0; CUDA_DEVICE_ORDER=PCI_BUS_ID", [], {"0": 1}),
    ],
)
def test_numbers_name_gpus_in_cudas_order(monkeypatch, nvml, variables, order, workers):
    """`order` has NVML's numbers of the GPUs that the driver lists."""

    def get_device(device, ordinal):
        device._obj.value = ordinal
        return 0 if ordinal < len(order) else 101

    def get_uuid(uuid, device):
        uuid.raw = UUID(int=order[device.value]).bytes
        return 0

    sizes = enumerate([2, 80, 24])
    nvml([{"uuid": f"GPU-{UUID(int=number)}", "free": size, "total": size} for number, size in sizes])
    driver = SimpleNamespace(cuInit=lambda _: 0, cuDeviceGet=get_device, cuDeviceGetUuid=get_uuid)
    monkeypatch.setattr(gpus.ctypes, "CDLL", lambda _: driver)
    set_variables(monkeypatch, variables)
    assert Counter(entries(plan_workers(ComputeConfig(), large=True))) == workers


def test_a_large_run_gets_as_many_workers_on_each_gpu_as_it_has_room_for(nvml):
    nvml([{"free": 80}, {"free": 20}])
    slots = plan_workers(ComputeConfig(), large=True)
    assert Counter(entries(slots)) == {A: 4, B: 2}
    assert slots[0].hardware(Device("cuda", "", 80 * GIB)).device.memory == 20 * GIB
    assert Counter(entries(plan_workers(ComputeConfig(), large=True, host_bound=True))) == {A: 8, B: 2}
    nvml([{"free": 7}])
    assert entries(plan_workers(ComputeConfig(), large=True)) == [A]


@pytest.mark.parametrize(("cores", "threads"), [(3, [3]), (4, [2, 2]), (8, [4, 4]), (12, [4, 4, 4])])
def test_a_large_run_gets_two_workers_from_four_cores_on(nvml, cores, threads):
    nvml([{"free": 80}])
    assert [slot.threads for slot in plan_workers(ComputeConfig(), True, JobRequest(cores, GIB, gpus=1))] == threads


@pytest.mark.parametrize(
    ("sections", "bound"),
    [({}, False), ({"kmeans": {}}, False), ({"kmeans": {"over": "regions"}}, True), ({"objects": {}}, True)],
)
def test_the_host_bounds_a_very_large_run_that_goes_on_with_its_regions(sections, bound):
    config = load_config({"input": {"path": "a.tif"}, "meanshift": {}, "output": {"path": "out"}, **sections})
    assert (is_host_bound(config, 4 * 10**9), is_host_bound(config, 10**9)) == (bound, False)


@pytest.mark.parametrize(("kind", "bound"), [({"of": {"above": 1}}, True), ({"function": "json:loads"}, False)])
def test_the_host_bounds_a_large_run_of_instances_unless_a_function_finds_them(kind, bound):
    config = load_config({"input": {"path": "a.tif"}, "instances": kind, "output": {"path": "out"}})
    assert (is_host_bound(config, 10**9), is_host_bound(config, 10**8)) == (bound, False)


@pytest.mark.parametrize(("gib", "workers", "streams"), [(8, 1, 2), (80, 1, 3), (80, 4, 1), (140, 4, 2), (140, 8, 1)])
def test_workers_that_share_a_gpu_get_a_second_stream_where_there_is_room(monkeypatch, gib, workers, streams):
    monkeypatch.setattr("pipeline.base.device._workers_on_device", workers)
    assert streams_for(gib * GIB) == streams


@pytest.mark.parametrize("workers", ["auto", 4])
def test_a_gpu_in_exclusive_process_mode_gets_one_worker(nvml, caplog, workers):
    nvml([EXCLUSIVE])
    [slot] = plan_workers(ComputeConfig(workers=workers), large=True)
    assert slot.threads == 32
    assert ("exclusive-process" in caplog.text) == (workers == 4)


def test_gpus_that_are_broken_or_closed_to_us_are_skipped(nvml):
    nvml([{"broken": True}, EXCLUSIVE | {"users": [1]}, EXCLUSIVE | {"users": [os.getpid()]}, {"mode": 2}])
    assert list(cuda_gpus()) == [C]
    nvml("mismatch")
    assert cuda_gpus() == {}


@pytest.mark.parametrize("driver", ["amd", "intel", "other"])
@pytest.mark.parametrize("choice", ["auto", "opencl"])
def test_amd_and_intel_gpus_under_slurm_each_get_a_worker(monkeypatch, driver, choice):
    """SLURM sets the variables of every maker. Each driver lists what its own variables leave."""
    opencl = pytest.importorskip("pipeline.backends.gpu.opencl")
    filters = {"amd": ["ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"], "intel": ["ZE_AFFINITY_MASK"], "other": []}

    def listed(variables):
        devices = [SimpleNamespace(name=str(number), global_mem_size=GIB) for number in range(4)]
        for name in filters[driver]:
            devices = [device for number, device in enumerate(devices) if str(number) in variables[name].split(",")]
        return devices

    for name in ("CUDA_VISIBLE_DEVICES", *filters["amd"], *filters["intel"]):
        monkeypatch.setenv(name, "2,3")
    granted = dict(os.environ)
    monkeypatch.setattr(gpus, "find_spec", lambda name: None if name == "pynvml" else True)
    monkeypatch.setattr(opencl, "list_devices", lambda gpu_only: listed(os.environ))
    slots = plan_workers(ComputeConfig(device=choice), large=False)
    assert [listed(granted | slot.environment)[int(slot.environment[OPENCL_DEVICE])].name for slot in slots] == [
        "2",
        "3",
    ]


@pytest.mark.parametrize(("device", "line"), [("auto", "16 GB) through CUDA, with 2 workers of 8"), ("cpu", "the CPU")])
def test_a_dry_run_plans_for_what_the_jobs_ask_for(device, line):
    if not find_spec("dask_jobqueue"):
        pytest.skip("the hpc extra is not installed")
    lines = list(describe_run(load_config(ROOT / "configs" / "slurm.yaml", [("compute.device", device)])))
    assert line in lines[2]
    assert "#SBATCH --gres=gpu:1" in lines[-1]
