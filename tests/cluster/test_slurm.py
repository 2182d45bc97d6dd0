"""The main job on a real SLURM, and the scripts for the other schedulers."""

import os
import shlex
import signal
import subprocess
import sys

import numpy as np
import pytest

import pipeline
from pipeline.cli import main
from pipeline.cluster.jobs import make_job
from pipeline.config import load_config
from pipeline.config.compute import ClusterConfig
from tests.support import slurm as one_node
from tests.support.runs import ROOT, command, environment
from tests.support.slurm import ask, wait_for

pytestmark = pytest.mark.xdist_group("slurm")

PART = [
    "--set",
    "input.roi={y: [0, 768], x: [0, 768]}",
    "--set",
    "compute.chunk=200",
    "--set",
    "cluster.dashboard=null",
]
JOBS = ["run", ROOT / "configs" / "slurm.yaml", *PART, "--set", "cluster.interface=lo", "--set", "cluster.cores=1"]


@pytest.fixture(scope="module")
def slurm():
    if reason := one_node.why_not():
        pytest.skip(reason)
    with one_node.one_node_slurm():
        yield


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    assert main(["run", str(ROOT / "configs" / "slide.yaml"), "--output", str(folder), *PART]) == 0
    return pipeline.Result(folder)


def check_same(folder, local):
    result = pipeline.Result(folder)
    assert np.array_equal(result.regions[:], local.regions[:])
    assert result.table.to_table().equals(local.table.to_table())
    return result


def no_jobs():
    return not ask("squeue", "-h", "--states=PENDING,RUNNING")


def test_submitted_jobs_give_the_local_labels(tmp_path, slurm, local):
    folder = tmp_path / "a folder"
    folder.mkdir()
    done = command(*JOBS, "--set", "cluster.prologue=echo gpu $CUDA_VISIBLE_DEVICES", cwd=folder)
    assert done.returncode == 0, done.stderr
    check_same(folder / "out" / "slurm", local)
    assert no_jobs()
    logs = list((folder / "seamfree-logs").iterdir())
    assert {log.read_text().splitlines()[0] for log in logs} == {"gpu 0", "gpu 1"}


def test_an_allocation_gives_the_local_labels(tmp_path, slurm, local):
    line = ["sbatch", "--nodes=1", "--gres=gpu:2", "--cpus-per-task=2", ROOT / "configs" / "allocation.sbatch"]
    arguments = [ROOT / "configs" / "slide.yaml", *PART, "--set", "cluster.interface=lo"]
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    subprocess.run([*line, *arguments], cwd=tmp_path, env=environment(PATH=path), check=True)
    wait_for(no_jobs, 300)
    [log] = tmp_path.glob("slurm-*.out")
    assert (tmp_path / "out" / "slide" / "run.json").exists(), log.read_text()
    assert check_same(tmp_path / "out" / "slide", local).summary["workers"] == 2  # one for each GPU


def test_a_job_that_sbatch_rejects_is_status_2_with_its_message(tmp_path, slurm):
    done = command(*JOBS, "--set", "cluster.queue=absent", cwd=tmp_path)
    assert done.returncode == 2
    assert "invalid partition specified: absent" in done.stderr
    assert "Traceback" not in done.stderr


def test_workers_that_never_connect_end_in_a_timeout(tmp_path, slurm):
    done = command(*JOBS, "--set", "cluster.prologue=sleep 600", "--set", "cluster.timeout=2", cwd=tmp_path)
    assert done.returncode == 2
    assert "cluster.interface" in done.stderr
    assert str(tmp_path / "seamfree-logs") in done.stderr
    assert no_jobs()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_cancels_the_jobs(tmp_path, slurm, number):
    line = [sys.executable, "-m", "pipeline", *JOBS, "--set", "cluster.directives=--hold"]
    with subprocess.Popen(line, cwd=tmp_path, env=environment()) as process:
        wait_for(lambda: not no_jobs())
        [node_spec] = (tmp_path / "seamfree-logs").iterdir()
        assert node_spec.stat().st_mode & 0o777 == 0o600
        process.send_signal(number)
        try:
            process.wait(120)
        finally:
            process.kill()
    assert process.returncode == 128 + number
    assert no_jobs()
    assert not node_spec.exists()


@pytest.mark.parametrize(
    ("kind", "lines"),
    [
        ("slurm", ["-p fast", "-A lab", "--cpus-per-task=8", "--mem=32G", "-t 02:30:00", "--gres=gpu:2"]),
        ("pbs", ["-q fast", "-A lab", "-l select=1:ncpus=8:mem=32768mb:ngpus=2", "-l walltime=02:30:00"]),
        ("sge", ["-q fast", "-P lab", "-pe smp 8", "-l m_mem_free=4096M", "-l h_rt=02:30:00", "-l gpu=2"]),
        ("lsf", ["-q fast", '-P "lab"', "-n 8", "-W 02:30", '-gpu "num=2"']),
    ],
)
def test_job_scripts_hold_what_the_config_asks_for(kind, lines):
    keys = {"queue": "fast", "account": "lab", "cores": 8, "memory": "32GiB", "walltime": "02:30:00", "gpus": 2}
    more = {"prologue": ["module load cuda"], "directives": ["--extra"], "skip_directives": ["seamfree"]}
    script = make_job(ClusterConfig(kind=kind, logs="/logs", **keys, **more), "/a b/$(spec)").job_script().splitlines()
    directives = [line.partition(" ")[2] for line in script[1:] if line.startswith("#")]
    assert set(directives) >= {*lines, "--extra"}
    assert not any("seamfree" in line for line in directives)
    assert script[-2] == "module load cuda"
    assert shlex.split(script[-1])[:6] == [
        "exec",
        sys.executable,
        "-P",
        "-m",
        "pipeline.cluster.node",
        "/a b/$(spec)",
    ]


def test_an_allocation_outside_slurm_is_refused(tmp_path, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_NUM_NODES", raising=False)
    changes = [("cluster.kind", "allocation"), ("output.path", str(tmp_path))]
    with pytest.raises(pipeline.UserError, match="not a SLURM job"):
        pipeline.run(load_config(ROOT / "configs" / "slide.yaml", changes))
