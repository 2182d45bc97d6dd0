"""The file of annotations, and the config for the next run."""

import json
import os

import pytest

from pipeline.config import load_config
from pipeline.results.result import Result
from pipeline.viewer.next_run import settings_for, write_config
from tests.viewer.conftest import run
from tests.viewer.page import get, post

pytestmark = pytest.mark.xdist_group("viewer")

THEIRS = [
    {
        "type": "Feature",
        "id": "PathAnnotationObject",
        "geometry": {"type": "Polygon", "coordinates": [[[0, 0], [9, 0], [9, 9], [0, 0]]]},
        "properties": {"classification": {"name": "Tumör", "colorRGB": -3670016}, "measurements": {"a": 1.5}},
    },
    {"type": "Feature", "geometry": None, "properties": {"note": "no shape"}},
    {"type": "Feature", "geometry": {"type": "Point", "coordinates": [3, 3], "plane": {"t": 4}}, "properties": {}},
    {"type": "Feature", "geometry": {"type": "Point", "coordinates": [15, 3]}, "properties": {"classification": 7}},
]


def add(address, points=((20, 20), (30, 20)), **values):
    return post(
        address, "add", **{"kind": "stroke", "points": points, "plane": 0, "name": "A", "colour": "#010203"} | values
    )


def names(state):
    return [shape["name"] for shape in state["shapes"]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_users_file_keeps_all_that_it_had(served, results, tmp_path, encoding):
    path, link = tmp_path / "mine.geojson", tmp_path / "link.geojson"
    path.write_text(json.dumps({"type": "FeatureCollection", "by": "me", "features": THEIRS[:3]}), encoding)
    path.chmod(0o640)
    link.symlink_to(path)
    address = served(*results["slide"], annotations=str(link))
    state = add(address)
    assert [(shape["name"], shape["colour"]) for shape in state["shapes"]] == [("Tumör", "#c80000"), ("A", "#010203")]
    saved = json.loads(path.read_bytes())
    assert (saved["by"], saved["features"][:3], path.stat().st_mode & 0o777) == ("me", THEIRS[:3], 0o640)

    path.write_text(json.dumps([*saved["features"], THEIRS[3]]))  # another program saves it meanwhile
    assert names(post(address, "delete", id=state["shapes"][0]["id"])) == ["A", "7"]
    assert names(post(address, "undo")) == ["A", "7", "Tumör"]
    assert names(post(address, "undo")) == ["7", "Tumör"]
    assert json.loads(path.read_bytes())["features"] == [*THEIRS[1:], THEIRS[0]]
    assert names(post(address, "undo", again=True)) == ["7", "Tumör", "A"]
    assert link.is_symlink()


@pytest.mark.parametrize(
    ("kind", "content", "cause"),
    [
        ("slide", '{"type": "FeatureCollection", "features": [', "cannot read"),
        ("slide", '{"a": 1}', "is not GeoJSON"),
        ("slide", " " * (2**24 + 1), "past the limit"),
        ("scene", json.dumps(THEIRS), "not in the image's map coordinates"),
    ],
    ids=["cut", "other", "large", "pixels on a map"],
)
def test_a_file_that_cannot_be_extended_is_left_alone(served, results, tmp_path, kind, content, cause):
    (tmp_path / "a.json").write_text(content)
    assert cause in add(served(*results[kind], annotations=str(tmp_path / "a.json")))["error"]
    assert (tmp_path / "a.json").read_text() == content


def test_only_shapes_that_training_can_use_are_saved(served, results, tmp_path):
    address = served(*results["scene"], annotations=str(tmp_path / "a.geojson"))
    assert "outside the result" in add(address, [(2, 2), (12, 12)])["error"]
    assert "outside the result" in add(address, plane=1)["error"]
    assert "three corners" in add(address, [(20, 20), (30, 20), (40, 20)], kind="polygon")["error"]
    assert "three corners" in add(address, kind="polygon")["error"]
    assert "end in *" in add(address, name="Ignore*")["error"]
    assert os.listdir(tmp_path) == []
    add(address, [(20, 20), (40, 40), (40, 20), (20, 40)], kind="polygon")
    add(address, [(20, 30)])
    saved = json.loads((tmp_path / "a.geojson").read_bytes())
    assert saved["crs"]["properties"]["name"] == "urn:ogc:def:crs:EPSG::32633"
    assert saved["features"][0]["geometry"]["type"] == "MultiPolygon"
    assert saved["features"][1]["geometry"] == {"type": "Point", "coordinates": [500_200, 5_299_700]}


def test_it_starts_from_the_runs_annotations_and_leaves_those_and_the_mask_alone(served, results, tmp_path):
    points = [{"type": "Point", "coordinates": [x, 6]} for x in (6, 18)]
    text = json.dumps(
        [{"geometry": point, "properties": {"kind": kind}} for kind, point in zip((2, 5), points, strict=True)]
    )
    (tmp_path / "first.geojson").write_text(text)
    (tmp_path / "mask.geojson").write_text(
        json.dumps({"type": "Polygon", "coordinates": [[[0, 0], [40, 0], [0, 40], [0, 0]]]})
    )
    keys = {"svm": {"annotations": str(tmp_path / "first.geojson"), "class_field": "kind"}, "meanshift": None}
    image = results["slide"][0].with_name("slide.ome.tif")
    result = run(image, tmp_path / "out", **keys, input={"level": 1}, mask=str(tmp_path / "mask.geojson"))
    address = served(result.path)
    state = json.loads(get(address, "annotations")[1])
    assert ([shape["geometry"] for shape in state["shapes"]], state["saved"]) == (points, False)
    assert names(add(address, name="5")) == ["2", "5", "5"]
    features = json.loads((tmp_path / "out.annotations.geojson").read_bytes())["features"]
    assert [feature["properties"]["classification"]["name"] for feature in features] == [2, 5, 5]
    assert (tmp_path / "first.geojson").read_text() == text
    assert "is an input" in add(served(result.path, annotations=str(tmp_path / "mask.geojson")))["error"]


def test_beside_a_read_only_result_it_goes_to_the_users_own_folder(served, results, tmp_path, monkeypatch):
    folder, access = results["slide"][0], os.access
    monkeypatch.setattr(os, "access", lambda path, mode: path != folder.parent and access(path, mode))  # root may write
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    path = add(served(folder))["path"]
    assert [str(each) for each in tmp_path.glob("seamfree/*/slide.annotations.geojson")] == [path]
    assert names(json.loads(get(served(folder), "annotations")[1])) == ["A"]


def test_the_next_config_replaces_no_file_and_no_result(results, tmp_path):
    result = Result(results["stack"][0])
    settings = settings_for(result, tmp_path / "a.geojson", "regions")
    (tmp_path / "stack-retrained.yaml").write_text("mine")
    (tmp_path / "stack-retrained-2").mkdir()
    commands = {write_config(settings, result.path, ["A", "B"]) for _ in range(2)}
    assert commands == {f"seamfree run {tmp_path}/stack-retrained-3.yaml"}
    assert (tmp_path / "stack-retrained.yaml").read_text() == "mine"
    config = load_config(tmp_path / "stack-retrained-3.yaml")
    assert (config.regions_from, config.objects.scale, config.instances.of.above) == (str(result.path), 8, 1000)
