"""Zones, against a plain count of the pixels whose centres lie in each shape."""

import csv
import json

import numpy as np
import pytest
import shapely
import tifffile

import pipeline
from pipeline.cli import main
from pipeline.stages import zones as stage
from tests.support.images import patches, stained
from tests.support.learning_runs import learning_config
from tests.support.runs import save, table_of
from tests.support.stripes import shape, write_shapes

pytestmark = pytest.mark.usefixtures("on_threads")

POLYGONS = [
    shapely.Point(30.2, 22.1).buffer(19).difference(shapely.Point(30, 20).buffer(5.3)),
    shapely.Polygon([(-5.1, 3.2), (70.3, 10.1), (20.2, 60.7)]),
    shapely.box(0, 0, 9, 9) | shapely.box(40, 30, 64, 48),
    shapely.box(100, 100, 110, 110),
]
PROPERTIES = [{"name": "=ring", "classification": {"name": "Tumor"}}, {"classification": {"name": "Region*"}}, {}, {}]


def write_zones(path):
    pairs = zip(POLYGONS, PROPERTIES, strict=True)
    return write_shapes(path, [{"geometry": each.__geo_interface__, "properties": own} for each, own in pairs])


def rows_of(folder):
    with (folder / "zones.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def number(cell):
    return float(cell or "nan")


def test_every_cell_agrees_with_a_plain_count(tmp_path, monkeypatch, caplog):
    image, classes = stained(0)
    image[:6, :20] = 0
    sections = {
        "input": {"nodata": 0, "pixel_size": 0.5, "derive": {"ratio": "red / blue"}},
        "measure": {"channels": ["ratio"]},
        "svm": {"annotations": str(save(tmp_path / "marks.tif", classes[..., None] * 3)), "samples": 50},
        "kmeans": {"clusters": 2},
        "instances": {"of": [6, 9]},
        "zones": write_zones(tmp_path / "zones.geojson"),
    }
    whole = pipeline.run(learning_config(save(tmp_path / "a.tif", image), tmp_path / "whole", **sections))
    monkeypatch.setitem(stage.CELLS, 2, (1, 20, 24))
    result = pipeline.run(learning_config(tmp_path / "a.tif", tmp_path / "out", compute={"chunk": 16}, **sections))
    assert (result.path / "zones.csv").read_bytes() == (whole.path / "zones.csv").read_bytes()
    assert "1 of its 4 zones lie outside" in caplog.text

    y, x = np.indices(classes.shape) + 0.5
    table, rows = table_of(result, "instances"), iter(rows_of(result.path))
    centroids = tuple(np.floor(table[f"centroid_{axis}"] + 0.5).astype(int) for axis in "yx")
    kinds = [("classes", str(value), result.classes[:] == value) for value in (3, 6, 9)]
    kinds += [("clusters", f"cluster {value}", result.clusters[:] == value) for value in (1, 2)]
    assert np.array_equal(result.instances[:] > 0, result.classes[:] > 3)
    for zone, polygon in zip(["'=ring", "Region*", "3", "4"], POLYGONS, strict=True):
        inside = shapely.contains_xy(polygon, x, y)
        unmasked, count = (inside & image.any(axis=-1)).sum(), inside[centroids].sum()
        for layer, name, where in [*kinds, ("instances", "instances", result.instances[:] > 0)]:
            row, values = next(rows), image[inside & where].astype(float)
            assert (row["zone"], row["layer"], row["name"]) == (zone, layer, name)
            assert (int(row["pixels"]), float(row["area_um2"])) == (len(values), len(values) / 4)
            assert row["fraction"] == (str(len(values) / int(unmasked)) if unmasked else "")
            if layer == "instances":
                assert (int(row["count"]), row["instances"]) == (count, "")
            else:
                assert (row["count"], int(row["instances"])) == ("", (inside & where)[centroids].sum())
                assert row["instance_fraction"] == (str(int(row["instances"]) / int(count)) if count else "")
            means = [values[:, 1].mean(), (values[:, 0] / values[:, 2]).mean()] if len(values) else [np.nan] * 2
            assert np.allclose([number(row["mean_1"]), number(row["mean_ratio"])], means, 1e-7, 0, True)
    assert next(rows, None) is None
    assert "&#39;=ring" in (result.path / "report.html").read_text()


def test_a_stack_with_a_crop_and_a_shape_on_one_plane(tmp_path):
    stack = patches(np.random.default_rng(0), (6, 20, 24), 1, np.float32)
    on_plane = shape("a", 2, 3, 10, 8)
    on_plane["geometry"]["plane"] = {"z": 4, "t": 0}
    zones = write_shapes(tmp_path / "a.geojson", [on_plane, shape("a", 2, 3, 10, 8) | {"properties": {"NAME": "all"}}])
    sections = {"input": {"roi": {"z": [1, 6], "x": [5, 24]}, "pixel_size": [2, 1, 1]}, "zones": zones}
    config = learning_config(save(tmp_path / "a.tif", stack), tmp_path / "out", **sections)
    rows = rows_of(pipeline.run(config | {"instances": {"of": {"above": 140}}}).path)
    for row, name, values in zip(rows, ("a", "all"), (stack[4, 3:11, 5:12], stack[1:, 3:11, 5:12]), strict=True):
        assert (row["zone"], int(row["zone_pixels"])) == (name, values.size)
        assert float(row["volume_um3"]) == 2 * (values > 140).sum() > 0
        assert float(row["mean_0"]) == pytest.approx(values[values > 140].mean(dtype=float), 1e-7)


def test_hectares_on_a_map(tmp_path):
    tags = [(33550, "d", 3, (10, 10, 0)), (33922, "d", 6, (0, 0, 0, 500000, 5000000, 0))]
    tags.append((34735, "H", 20, (1, 1, 0, 4, 1024, 0, 1, 1, 1025, 0, 1, 1, 3072, 0, 1, 32633, 3076, 0, 1, 9001)))
    tifffile.imwrite(tmp_path / "a.tif", np.repeat(np.uint8([10, 200]), 20)[None].repeat(30, 0), extratags=tags)
    parcel = shape(None, 500100, 4999800, 200, 150) | {"properties": {"Name": "parcel"}}
    crs = {"type": "name", "properties": {"name": "EPSG:32633"}}
    (tmp_path / "a.geojson").write_text(json.dumps({"crs": crs, "features": [parcel]}))
    sections = {"kmeans": {"clusters": 2}, "zones": str(tmp_path / "{stem}.geojson")}
    rows = rows_of(pipeline.run(learning_config(tmp_path / "a.tif", tmp_path / "out", **sections)).path)
    assert [(row["zone"], float(row["area_ha"])) for row in rows] == [("parcel", pytest.approx(1.5))] * 2


def test_zones_are_an_input_and_their_table_is_a_file_of_the_result(tmp_path, capsys):
    sections = {"kmeans": {"clusters": 2}, "zones": write_zones(tmp_path / "a.geojson")}
    config = learning_config(save(tmp_path / "a.tif", stained(0)[0]), tmp_path / "out", **sections)
    out = pipeline.run(config).path
    assert main(["export", str(out), "--layer=clusters", f"--to={tmp_path / 'a.geojson'}"]) == 2
    write_shapes(tmp_path / "a.geojson", [])
    with pytest.raises(pipeline.UserError, match=r"zones .* has changed"):
        pipeline.run(config)
    assert rows_of(pipeline.run(config, overwrite=True).path) == []
    (out / "zones.csv").write_text("edited")
    assert main(["verify", str(out)]) == 2
    assert "zones.csv is damaged" in capsys.readouterr().err
    pipeline.run(config | {"zones": None}, overwrite=True)
    assert not (out / "zones.csv").exists()
    with pytest.raises(pipeline.UserError, match="zones should be shapes"):
        pipeline.run(config | {"zones": str(tmp_path / "a.tif")}, overwrite=True)
