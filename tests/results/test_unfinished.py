"""What can happen to the files of a run that is not finished. The result is exact, or there is none."""

import errno
import functools
import http.server
import itertools
import json
import logging
import os
import shutil
import threading

import pytest
import zarr
from distributed import LocalCluster

import pipeline
from pipeline.base.errors import RunError
from pipeline.cli import main
from pipeline.labels import connect as numbering
from pipeline.labels.connect.roots import Reduction
from pipeline.runs import image as image_run
from pipeline.store.files import OutputWriter
from pipeline.store.local import LocalStore
from pipeline.tasks.sizing import Stripes
from tests.support.runs import config_for, contents
from tests.support.unfinished import IMAGE, SETTINGS, before, config_in, stop

PART, SHARD = "regions.parquet/part-0000000.parquet", "regions.ome.zarr/0/c/0/0"


def spoil(path, how):
    data = bytearray(path.read_bytes())
    if how == "deleted":
        path.unlink()
    else:
        data[len(data) // 2 :] = {"cut": b"", "zeroed": b"\0" * 9 + data[len(data) // 2 + 9 :]}.get(how, b"")
        path.write_bytes(b"" if how == "emptied" else data)


@pytest.mark.parametrize(
    ("files", "how", "reused"),
    [
        ("scratch-*/segment-*/0/5", "zeroed", 11),
        ("scratch-*/segment-*/0/5", "emptied", 11),
        ("scratch-*/segment.*/0/0", "cut", 12),
        ("result-*/regions.ome.zarr/0/c/0/0", "deleted", 12),
        ("result-*/regions.parquet/*", "zeroed", 12),
        ("started.json", "emptied", 0),
    ],
)
def test_a_resume_redoes_what_is_damaged_and_no_other_chunk(tmp_path, config, expected, files, how, reused):
    stop(config)
    assert [spoil(path, how) for path in list((tmp_path / "out" / ".seamfree").glob(files))]
    result = pipeline.run(config)
    assert (contents(result.path), result.summary["chunks"]["reused"]) == (expected, reused)


def test_a_changed_plan_is_not_resumed(tmp_path, config, expected):
    stop(config)
    record = tmp_path / "out" / ".seamfree" / "started.json"
    record.write_text(record.read_text().replace('"link_weight": 1024', '"link_weight": 9024'))
    shutil.rmtree(next(record.parent.glob("scratch-*")))
    assert contents(pipeline.run(config).path) == expected


def test_the_pieces_of_older_code_are_not_taken(config, expected, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("pipeline.tasks.runner._PIECE_FORMAT", 0)
        stop(config)
    result = pipeline.run(config)
    assert result.summary["chunks"]["reused"] == 0 and contents(result.path) == expected


def test_the_piece_of_another_run_is_not_taken(tmp_path, config, expected):
    stop(config)
    stop(config_in(tmp_path, "other", meanshift={"spatial_radius": 2, "min_size": 40}))
    ours, theirs = (next(tmp_path.glob(f"{name}/.seamfree/scratch-*/segment-*/0/5")) for name in ("out", "other"))
    shutil.copyfile(theirs, ours)
    assert contents(pipeline.run(config).path) == expected


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_copied_folder_and_its_original_both_resume(tmp_path, config, expected, elsewhere):
    compute = {"chunk": 16, "scratch": str(tmp_path / "fast") if elsewhere else None}
    stop(config_in(tmp_path, compute=compute))
    shutil.copytree(tmp_path / "out", tmp_path / "copy")
    copy, original = (pipeline.run(config_in(tmp_path, name, compute=compute)) for name in ("copy", "out"))
    assert contents(copy.path) == contents(original.path) == expected
    assert original.summary["chunks"]["reused"] == 12
    assert not list(tmp_path.glob("fast/*"))


def test_a_late_task_on_an_external_cluster_puts_nothing_into_the_next_run(tmp_path, config, expected):
    held, go, ended, store = threading.Event(), threading.Event(), threading.Event(), Reduction.store

    def storing(self, context, index, *rest):
        if self.stripes == Stripes.of(self.layout.width, 5):
            go.set()
            assert ended.wait(60)
        elif index == 0 and not held.is_set():
            held.set()
            assert go.wait(60)
            try:
                return store(self, context, index, *rest)
            finally:
                ended.set()
        else:
            assert held.wait(60)
            raise RunError("interrupted")
        store(self, context, index, *rest)

    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=1, threads_per_worker=16, processes=False, protocol="tcp", **loopback) as cluster,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(Reduction, "store", storing)
        external = {"kind": "external", "address": cluster.scheduler_address}
        with pytest.raises(RunError, match="interrupted"):
            pipeline.run(config_in(tmp_path, cluster=external, meanshift={"spatial_radius": 2, "min_size": 40}))
        result = pipeline.run(config_in(tmp_path, cluster=external), overwrite=True)
    assert ended.is_set()
    assert contents(result.path) == expected


def test_a_layer_that_disagrees_with_its_table_gives_no_result(tmp_path, config, device, monkeypatch):
    read = numbering.read_chunks

    def misnumbered(*arguments, **named):
        chunks = read(*arguments, **named)
        chunks[3].labels[1] += 1
        return chunks

    monkeypatch.setattr(numbering, "read_chunks", misnumbered)
    with pytest.raises(RunError, match="do not agree with their table"):
        pipeline.run(config_in(tmp_path, compute={"chunk": 16, "device": device}))
    assert os.listdir(tmp_path / "out") == [".seamfree"]


def test_every_output_is_on_the_disk_before_run_json_appears(tmp_path, config):
    flushed = set()

    def note(descriptor):
        if not (tmp_path / "out" / "run.json").exists():
            flushed.add(os.fstat(descriptor).st_ino)

    with before(os, "fsync", note):
        result = pipeline.run(config)
    assert {path.stat().st_ino for path in (result.path, *result.path.rglob("*"))} <= flushed


def test_a_file_that_is_always_damaged_ends_the_run_with_its_name(config, monkeypatch):
    write = OutputWriter.write
    monkeypatch.setattr(LocalStore, "repair_waits", (0, 0))
    monkeypatch.setattr(
        OutputWriter, "write", lambda self, key, data: (write(self, key, data), spoil(self.store.path(key), "cut"))
    )
    with pytest.raises(RunError, match=r"regions\..* each time that it is written"):
        pipeline.run(config)


def spoiling(names):
    """Before each check of the outputs, spoil the next of some files."""

    def spoil_next(runner, _):
        if name := next(names, None):
            spoil(runner.context.store.path(name), "cut")

    return before(image_run, "check_outputs", spoil_next)


def test_a_stage_that_fails_again_later_is_repaired_as_often_again(config, expected, monkeypatch):
    """On NFS, each time may take most of its repairs."""
    monkeypatch.setattr(LocalStore, "repair_waits", (0, 0))
    with spoiling(names := iter([PART, PART, SHARD, PART, PART])):
        assert contents(pipeline.run(config).path) == expected
    assert list(names) == []


def test_two_files_that_are_damaged_in_turn_end_the_run(config, monkeypatch):
    monkeypatch.setattr(LocalStore, "repair_waits", (0, 0))
    with spoiling(itertools.cycle([PART, SHARD])), pytest.raises(RunError, match="each time that it is written"):
        pipeline.run(config)


@pytest.mark.parametrize("at", range(0, 30, 6))
def test_one_passing_error_does_not_end_the_run(config, expected, at):
    calls = iter(range(10**6))

    def fail_once(source, _):
        if str(source).endswith(".partial") and next(calls) == at:
            raise OSError(errno.EIO, "Input/output error")

    with before(os, "replace", fail_once):
        assert contents(pipeline.run(config).path) == expected
    assert next(calls) > at


def test_a_web_server_that_fails_now_and_then_is_asked_again(tmp_path, expected, caplog):
    zarr.create_array(tmp_path / "a.zarr", data=IMAGE, chunks=(24, 32, 3))
    asked = []

    class Unsteady(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            asked.append(self.path)
            if self.path.endswith(("zarr.json", "c/1/1/0")) and asked.count(self.path) in (1, 4):
                return self.send_error(503)
            return super().send_head()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Unsteady, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            with caplog.at_level(logging.WARNING):
                config = config_for(f"http://127.0.0.1:{server.server_port}/a.zarr", tmp_path / "out", **SETTINGS)
                assert contents(pipeline.run(config).path) == expected
        finally:
            server.shutdown()
    assert "503" in caplog.text


def test_a_full_disk_names_the_file_and_says_how_to_go_on(tmp_path, config, expected, capsys):
    def full(_, target):
        if "regions.parquet" in str(target):
            raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "config.yaml").write_text(json.dumps(config))
    with before(os, "replace", full):
        assert main(["run", str(tmp_path / "config.yaml")]) == 1
    said = capsys.readouterr().err.splitlines()[-1]
    assert "part-0000000.parquet: No space left on device" in said and "run the same command again" in said
    result = pipeline.run(config)
    assert (contents(result.path), result.summary["chunks"]["reused"]) == (expected, 12)


def test_a_filesystem_with_no_locks_runs_a_batch_of_pictures(tmp_path, monkeypatch, expected):
    fcntl, imagecodecs = pytest.importorskip("fcntl"), pytest.importorskip("imagecodecs")

    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    for name in ("flock", "lockf"):
        monkeypatch.setattr(fcntl, name, refuse)
    imagecodecs.imwrite(tmp_path / "a.png", IMAGE)
    batch = pipeline.run(config_for(tmp_path / "*.png", tmp_path / "out", **SETTINGS))
    assert contents(batch.results["a"].path) == expected


def test_taking_a_result_back_tries_no_absent_name(tmp_path, config, expected):
    """NFS would remember that name as absent when the result is moved into place again."""
    failures, deleted = iter([True]), []

    def fail_once(source, target):
        if target == tmp_path / "out" / "report.html" and next(failures, False):
            raise OSError(errno.EIO, "passing")

    with before(os, "replace", fail_once), before(os, "unlink", deleted.append):
        assert contents(pipeline.run(config).path) == expected
    assert next(failures, None) is None
    assert [path for path in deleted if "/out/regions." in str(path)] == []


def test_moving_a_result_into_folders_that_are_there_tries_no_absent_name(tmp_path, config, expected):
    """A run that is killed while it takes a result back leaves such folders."""
    stop(config)
    (tmp_path / "out" / "regions.ome.zarr" / "0").mkdir(parents=True)
    absent = []

    def note(path):
        if "/out/regions.ome.zarr/" in str(path) and not os.access(path, os.F_OK):
            absent.append(path)

    with before(os, "stat", note):
        result = pipeline.run(config)
    assert (contents(result.path), absent) == (expected, [])
