"""An input that changes during a run or after it. No result mixes two states of it, or stands for the wrong one."""

import functools
import http.server
import os
import shutil
import threading

import numpy as np
import pytest
import zarr

import pipeline
from pipeline.labels.connect.roots import Reduction
from pipeline.sources import fingerprints
from tests.support.runs import config_for, contents, rewrite
from tests.support.unfinished import IMAGE, OTHER, SETTINGS, before, config_in, stop


def test_an_input_that_is_rewritten_during_the_run_gives_no_result(tmp_path, config, expected):
    def twice(_, __, index, *rest):
        if index in (3, 8):  # in the end the file is as it was
            rewrite(tmp_path / "a.tif", OTHER if index == 3 else IMAGE)

    config["compute"]["threads"] = 1
    with before(Reduction, "store", twice), pytest.raises(pipeline.UserError, match="changed during the run"):
        pipeline.run(config)
    assert not (tmp_path / "out" / "run.json").exists()
    assert contents(pipeline.run(config).path) == expected


def test_an_input_that_is_rewritten_with_its_size_and_time_is_noticed(tmp_path, config):
    stop(config)
    pipeline.run(config_in(tmp_path, "finished"))
    changed = IMAGE.copy()
    changed[20, 30, 1] ^= 1
    rewrite(tmp_path / "a.tif", changed)
    for output in ("out", "finished"):
        with pytest.raises(pipeline.UserError, match=r"a\.tif has changed since"):
            pipeline.run(config_in(tmp_path, output))


def test_a_change_that_the_sample_misses_starts_the_run_again(tmp_path, config, expected, monkeypatch, caplog):
    monkeypatch.setattr(fingerprints, "_sample", lambda files: [])
    rewrite(tmp_path / "a.tif", OTHER)
    stop(config)
    rewrite(tmp_path / "a.tif", IMAGE)
    assert contents(pipeline.run(config).path) == expected
    assert "was written to after this run began" in caplog.text


@pytest.mark.parametrize("has_regions", [True, False])
def test_a_change_that_the_sample_misses_is_noticed_in_a_finished_run(tmp_path, config, monkeypatch, has_regions):
    monkeypatch.setattr(fingerprints, "_sample", lambda files: [])
    if not has_regions:
        config["kmeans"] = {"clusters": 2}
        del config["meanshift"]
    summary = pipeline.run(config).summary
    (tmp_path / "a.tif").chmod(0o600)
    os.replace(shutil.copy2(tmp_path / "a.tif", tmp_path / "b.tif"), tmp_path / "a.tif")
    assert pipeline.run(config).summary == summary

    pipeline.run(config, overwrite=True)
    changed = IMAGE.copy()
    changed[20, 30, 1] ^= 1
    rewrite(tmp_path / "a.tif", changed)
    with pytest.raises(pipeline.UserError, match=r"a\.tif (has changed since|was written to)"):
        pipeline.run(config)


def test_regions_do_not_vouch_for_a_channel_that_only_cells_read(tmp_path, config, monkeypatch):
    monkeypatch.setattr(fingerprints, "_sample", lambda files: [])
    config["input"]["channels"] = [0]
    config |= {"instances": {"of": {"above": 100}}, "cells": {"grow": 2, "within": {"channel": 1, "above": 50}}}
    pipeline.run(config)
    rewrite(tmp_path / "a.tif", IMAGE * np.uint8([1, 0, 1]))
    with pytest.raises(pipeline.UserError, match="was written to"):
        pipeline.run(config)


def test_an_input_that_is_staged_again_as_a_copy_resumes(tmp_path, config):
    stop(config)
    os.replace(shutil.copy2(tmp_path / "a.tif", tmp_path / "b.tif"), tmp_path / "a.tif")
    assert pipeline.run(config).summary["chunks"]["reused"] == 12


def test_a_large_input_is_sampled_from_end_to_end(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "_BLOCK", 16)
    path, found = tmp_path / "a.bin", set()
    for changed in (None, 0, 50_000 - 8 * 16 - 200, 99_999):
        data = np.zeros(100_000, np.uint8)
        data[changed : None if changed is None else changed + 1000] = changed is not None
        data.tofile(path)
        os.utime(path, ns=(0, 0))
        found.add(fingerprints.scan(str(path)).fingerprint)
    assert len(found) == 4


def test_a_chunk_that_changes_on_a_web_server_is_noticed(tmp_path, on_threads):
    store = zarr.create_array(tmp_path / "a.zarr", data=IMAGE, chunks=(24, 32, 3))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            config = config_for(f"http://127.0.0.1:{server.server_port}/a.zarr", tmp_path / "out", **SETTINGS)
            assert pipeline.run(config).summary == pipeline.run(config).summary
            store[:24, :32] = OTHER[:24, :32]
            with pytest.raises(pipeline.UserError, match=r"a\.zarr has changed since"):
                pipeline.run(config)
        finally:
            server.shutdown()
