"""What earlier releases stored still opens.

Each archive in `released` holds a synthetic image, the result that a release wrote for it, and that result's layers and
columns in `expected.npz`. An archive is never written again: a new format gets a new one.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import pipeline
from pipeline.cli import main
from pipeline.config import load_config
from pipeline.results import resume
from pipeline.results.record import FORMAT
from tests.support.runs import config_for, table_of

RELEASED = Path(__file__).parents[1] / "released"
SECTIONS = ("features", "meanshift", "objects", "kmeans", "instances", "compute")


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request, tmp_path):
    shutil.unpack_archive(RELEASED / f"format-{request.param}.zip", tmp_path)
    with np.load(tmp_path / "expected.npz") as expected:
        return dict(expected)


def check_whole(result, expected):
    found = {name: result.layer(name)[:] for name in result.layers}
    for layer in result.tables:
        start = "table" if layer == "regions" else layer
        found |= {f"{start}.{name}": column for name, column in table_of(result, layer).items()}
    assert found.keys() == expected.keys()
    for name, values in found.items():
        assert np.array_equal(values, expected[name]), name


def test_a_stored_result_opens_whole_and_exports(stored, tmp_path):
    check_whole(pipeline.Result(tmp_path / "result"), stored)
    assert main(["export", str(tmp_path / "result"), "--to", str(tmp_path / "a.geojson")]) == 0
    features = json.loads((tmp_path / "a.geojson").read_bytes())["features"]
    names = {each["properties"]["label"]: each["properties"]["classification"]["name"] for each in features}
    assert names == dict(zip(stored["table.label"], stored["table.class_name"], strict=True))


def test_verify_passes_it_and_notices_a_lost_shard(stored, tmp_path, capsys):
    assert main(["verify", str(tmp_path / "result")]) == 0
    assert ("no checksums" in capsys.readouterr().out) == (pipeline.Result(tmp_path / "result").summary["format"] == 1)
    (tmp_path / "result" / "classes.ome.zarr" / "0" / "c" / "0" / "0").unlink()
    assert main(["verify", str(tmp_path / "result")]) == 2
    assert "classes.ome.zarr" in capsys.readouterr().err


def test_overwrite_replaces_it_and_keeps_the_users_files(stored, tmp_path):
    mine = tmp_path / "result" / "classes.ome.zarr" / "labels" / "zarr.json"
    mine.parent.mkdir()
    mine.touch()
    result = pipeline.run(config_for(tmp_path / "image.tif", tmp_path / "result"), overwrite=True)
    names = {path.relative_to(result.path).as_posix() for path in result.path.rglob("*") if path.is_file()}
    assert names == {*result.summary["files"], "run.json", "classes.ome.zarr/labels/zarr.json"}


def test_a_stored_model_and_stored_settings_give_the_stored_result(stored, tmp_path):
    settings = pipeline.Result(tmp_path / "result").summary["config"]
    sections = {name: settings[name] for name in SECTIONS if name in settings}
    sections |= {"svm": {"model": str(tmp_path / "result" / "model.npz")}, "output": {"filtered": True}}
    check_whole(pipeline.run(config_for(tmp_path / "image.tif", tmp_path / "again", **sections)), stored)


def svm_configs(folder, version):
    """The config of a stored result, and a function that gives it with only some keys of `svm` typed."""
    shutil.unpack_archive(RELEASED / f"format-{version}.zip", folder)
    earlier = pipeline.Result(folder / "result").summary["config"]
    typed = {key: earlier["svm"][key] for key in ("over", "annotations")}
    return earlier, lambda **keys: load_config(earlier | {"svm": typed | keys})


def test_a_config_that_left_the_svm_to_the_defaults_of_format_1_is_still_that_of_its_result(tmp_path):
    earlier, typed = svm_configs(tmp_path, 1)
    for config in (typed(), typed(C=1, scales=[2, 6])):
        resume.check_same_config(earlier, config)
    with pytest.raises(pipeline.UserError, match=r"svm\.C is 1\.0, not 3\.0"):
        resume.check_same_config(earlier, typed(C=3))


def test_in_format_2_those_values_were_typed_and_differ_from_the_defaults(tmp_path):
    earlier, typed = svm_configs(tmp_path, 2)
    resume.check_same_config(earlier, typed(C=1, scales=[2, 6], features="auto"))
    with pytest.raises(pipeline.UserError, match=r"svm\.C is 1\.0, not 'auto'"):
        resume.check_same_config(earlier, typed())


def test_a_model_that_records_no_colours_cannot_calibrate(tmp_path):
    shutil.unpack_archive(RELEASED / "format-1.zip", tmp_path)
    sections = {"svm": {"model": str(tmp_path / "result" / "model.npz")}, "features": {"calibrate": "image"}}
    with pytest.raises(pipeline.UserError, match="train it again"):
        pipeline.run(config_for(tmp_path / "image.tif", tmp_path / "again", **sections))


def test_stored_regions_can_be_reused(stored, tmp_path):
    sections = {"regions_from": str(tmp_path / "result"), "svm": {"model": str(tmp_path / "result" / "model.npz")}}
    config = config_for(tmp_path / "image.tif", tmp_path / "again", **sections)
    del config["meanshift"]
    result = pipeline.run(config)
    assert np.array_equal(result.regions[:], stored["regions"])
    assert np.array_equal(result.classes[:], stored["classes"])
