"""The command line and the result folder."""

import importlib.metadata
import json
import os
import pty
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import yaml
from dask.utils import parse_bytes

import pipeline
from pipeline.base import compiling
from pipeline.cli import main
from pipeline.config import load_config
from pipeline.results.folder import ResultFolder
from pipeline.results.resume import Inputs
from tests.support.images import patches
from tests.support.runs import ROOT, command, config_for, environment, save


@pytest.fixture
def config(tmp_path):
    image = save(tmp_path / "image.tif", patches(np.random.default_rng(0), (60, 70), 3))
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config_for(image, tmp_path / "out")))
    return str(tmp_path / "config.yaml")


def test_the_sample_slide_runs_as_the_readme_says(tmp_path):
    done = command("run", ROOT / "configs" / "slide.yaml", cwd=tmp_path, XDG_CACHE_HOME=str(tmp_path / "cache"))
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("\n") == 1
    assert "16,182 regions" in done.stdout
    assert "dashboard: http://127.0.0.1:" in done.stderr
    assert "segment: 100%" in done.stderr
    assert "\r" not in done.stderr
    folder = tmp_path / "out" / "slide"
    assert done.stderr.endswith(f"to see the result: seamfree view {folder}\n")
    assert sorted(os.listdir(folder)) == ["regions.ome.zarr", "regions.parquet", "report.html", "run.json"]
    summary = json.loads((folder / "run.json").read_text())
    assert (summary["format"], summary["version"], summary["chunks"]["reused"]) == (2, pipeline.__version__, 0)
    assert summary["seconds"]["total"] > summary["seconds"]["segment"] > 0


def test_a_terminal_gets_a_bar_with_the_rate_and_the_time_left(config):
    import termios

    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    subprocess.run([sys.executable, "-m", "pipeline", "run", config], stderr=theirs, env=environment(), check=True)
    shown = os.read(ours, 4096).decode(errors="replace")
    assert "segment        : 100%|" in shown
    assert "<00:00" in shown
    assert "px/s" in shown


def test_help_and_info_import_nothing_heavy(config):
    from benchmarks.startup import rows

    assert [row.result for row in rows(load_config(config).input.path)] == ["none"]


@pytest.mark.parametrize("fate", ["swallowed", "replaced"])
def test_a_signal_stops_the_command_whatever_a_library_does_with_it(monkeypatch, config, fate):
    cleaned = []

    def run(*_):
        try:
            try:
                signal.raise_signal(signal.SIGTERM)
            except BaseException:
                if fate == "replaced":
                    raise ImportError from None
            time.sleep(60)
        finally:
            time.sleep(0.7)  # longer than the wait between two tries, which must leave a clean-up alone
            cleaned.append(True)

    monkeypatch.setattr("pipeline.api.run.run_loaded", run)
    assert main(["run", config]) == 143
    assert cleaned


def test_cuda_without_a_gpu_is_an_error(tmp_path, config):
    done = command("run", config, "--set", "compute.device=cuda", CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("error: compute.device is cuda, but")
    assert done.stderr.count("\n") == 1
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--input", "absent.tif"], "absent.tif does not exist"),
        (["--set", "compute.chunk=[32,32,32]"], "compute.chunk has 3 values"),
        (["--set", "meanshift.range_radius=1e-9"], "meanshift.range_radius is under the limit"),
        (["--shard", "0/2"], "--shard needs a batch"),
    ],
)
def test_a_fault_is_status_2_and_leaves_nothing(tmp_path, capsys, config, arguments, cause):
    assert main(["run", config, *arguments]) == 2
    assert cause in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "out").exists()


def test_a_whole_run_is_skipped_and_another_needs_overwrite(tmp_path, capsys, config):
    summary = tmp_path / "out" / "run.json"
    assert main(["run", config, "--set", "output.filtered=true"]) == 0
    first = summary.read_bytes()
    (tmp_path / "out" / "notes.txt").write_text("mine")
    assert main(["run", config, "--set", "output.filtered=true", "--set", "compute.chunk=16"]) == 0
    assert main(["run", config]) == 2
    assert "output.filtered is True, not False" in capsys.readouterr().err
    # A run that cannot start leaves the earlier result alone.
    assert main(["run", config, "--overwrite", "--set", "compute.chunk=[16,16,16]"]) == 2
    assert summary.read_bytes() == first
    assert main(["run", config, "--overwrite"]) == 0
    assert pipeline.Result(tmp_path / "out").layers == ["regions"]
    assert (tmp_path / "out" / "notes.txt").read_text() == "mine"


def test_a_changed_input_is_noticed(tmp_path, config):
    pipeline.run(config)
    save(tmp_path / "image.tif", patches(np.random.default_rng(1), (60, 70), 3))
    with pytest.raises(pipeline.UserError, match="has changed"):
        pipeline.run(config)


def test_a_run_that_met_a_fault_starts_again_once_it_is_mended(tmp_path, config):
    image = np.ones((40, 40, 1), np.float32)
    image[39, 39] = -3e38
    save(tmp_path / "image.tif", image)
    arguments = ["run", config, "--set", "features.space=raw", "--set", "compute.chunk=16"]
    assert main(arguments) == 2
    assert main(arguments) == 2
    assert main([*arguments, "--set", "input.nodata=-3e38"]) == 0
    assert pipeline.Result(tmp_path / "out").summary["chunks"]["reused"] == 0
    assert main(arguments) == 2  # now the result is whole, and is kept


def test_overwrite_never_deletes_what_the_run_reads(tmp_path, capsys, config):
    assert main(["run", config, "--set", "output.filtered=true"]) == 0
    assert main(["run", config, "--overwrite", "--input", str(tmp_path / "out" / "filtered.ome.zarr")]) == 2
    assert "would replace" in capsys.readouterr().err
    assert pipeline.Result(tmp_path / "out").layers == ["regions", "filtered"]


def test_a_folder_of_other_files_is_refused_even_with_overwrite(tmp_path, config):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "report.html").write_text("mine")
    assert main(["run", config, "--overwrite"]) == 2
    assert os.listdir(tmp_path / "out") == ["report.html"]


def test_a_folder_in_use_is_refused(config):
    loaded = load_config(config)
    with ResultFolder(loaded, Inputs.named_by(loaded)).claim(False), pytest.raises(pipeline.UserError, match="in use"):
        pipeline.run(config)


def test_scratch_elsewhere_goes_when_the_result_is_whole(tmp_path, config):
    assert main(["run", config, "--set", f"compute.scratch={tmp_path / 'fast'}"]) == 0
    assert os.listdir(tmp_path / "fast") == []


def test_a_dry_run_prints_the_plan_and_writes_nothing(tmp_path, capsys, config):
    assert main(["run", config, "--dry-run", "--set", "compute.chunk=32"]) == 0
    lines = dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines())
    assert lines["chunks"].startswith("6 of 32 x 32")
    assert lines["halo"].startswith("59 x 59")
    assert {"memory", "scratch", "output"} <= set(lines)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("more", [{}, {"cells": {"grow": 2}}])
def test_a_dry_run_counts_the_tables_of_instances(tmp_path, capsys, monkeypatch, more):
    image = np.random.default_rng(0).integers(0, 20_000, (440, 440, 20), np.uint16)
    image[(np.indices(image.shape[:2]) % 11 < 6).all(0), 0] += 40_000
    instances = {"of": {"channel": 0, "above": 30_000}}
    keys = config_for(save(tmp_path / "image.tif", image), tmp_path / "out", meanshift=None, instances=instances)
    (config := tmp_path / "config.yaml").write_text(yaml.safe_dump(keys | more))
    found = {}

    def size(folder):
        return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())

    def clean_up(folder, delete=ResultFolder.clean_up):
        found["scratch"] = size(folder.scratch.path())
        delete(folder)

    monkeypatch.setattr(ResultFolder, "clean_up", clean_up)
    assert main(["run", str(config), "--dry-run"]) == 0
    lines = dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines())
    found["output"] = size(pipeline.run(config).path)
    for name in ("scratch", "output"):
        assert 0.5 < parse_bytes(lines[name].removeprefix("about ")) / found[name] < 2


def test_doctor_names_the_devices(capsys):
    assert main(["doctor"]) == 0
    assert {"cpu", "cuda", "libraries"} <= {line.partition(":")[0] for line in capsys.readouterr().out.splitlines()}


def test_doctor_names_a_missing_library_and_goes_on(monkeypatch, capsys):
    version = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version(name.replace("rasterio", "not-installed")))
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert "rasterio is missing" in report
    assert "compute.device auto takes" in report


def test_an_export_says_once_that_it_is_compiling(config, tmp_path, monkeypatch, capsys, on_threads):
    def export(*_):
        for is_compiling in (True, False, True, False):
            compiling.HERE.note("test", is_compiling)

    assert main(["run", config]) == 0
    capsys.readouterr()
    monkeypatch.setattr("pipeline.export.export", export)
    assert main(["export", str(tmp_path / "out"), "--to", str(tmp_path / "regions.geojson")]) == 0
    assert capsys.readouterr().err.count("compiling kernels") == 1
