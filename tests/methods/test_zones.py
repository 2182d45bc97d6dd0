"""Zones, against a plain count of the pixels whose centres lie in each shape."""

import csv
import json
from functools import partial

import numpy as np
import pytest
import roifile
import shapely
import tifffile

import pipeline
from pipeline.cli import main
from pipeline.labels import overlaps
from pipeline.labels.overlaps import BLOCKS
from pipeline.methods import zones as stage
from tests.sources import writers
from tests.sources.test_shapes import corners, feature, imagescope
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
    monkeypatch.setitem(BLOCKS, 2, (1, 20, 24))
    monkeypatch.setattr(stage, "_MOST_SUMS", 700)
    result = pipeline.run(learning_config(tmp_path / "a.tif", tmp_path / "out", compute={"chunk": 16}, **sections))
    assert (result.path / "zones.csv").read_bytes() == (whole.path / "zones.csv").read_bytes()
    assert "1 of its 4 zones lie outside" in caplog.text

    y, x = np.indices(classes.shape) + 0.5
    table, rows = table_of(result, "instances"), iter(rows_of(result.path))
    centroids = tuple(np.floor(table[f"centroid_{axis}"] + 0.5).astype(int) for axis in "yx")
    held = [shapely.contains_xy(each, x, y)[centroids] for each in POLYGONS]
    smallest = np.where(held, shapely.area(POLYGONS)[:, None], np.inf).argmin(axis=0)
    assert np.array_equal(table["zone_number"], (smallest + 1) * np.any(held, axis=0))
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
                own = table["class" if layer == "classes" else "cluster"] == int(name.split()[-1])
                assert (row["count"], int(row["instances"])) == ("", (inside[centroids] & own).sum())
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


def test_an_instance_counts_under_most_of_its_pixels(tmp_path, on_threads):
    classes = np.ones((32, 96), np.uint8)
    for left in range(2, 60, 15):
        classes[2:14, left : left + 12] = 2
        classes[6:10, left + 4 : left + 8] = 1
    classes[20:24, 10:18] = [2] * 4 + [3] * 4  # a tie, whose centroid lies on the higher class
    sections = {
        "svm": {"annotations": str(save(tmp_path / "marks.tif", classes[..., None])), "features": ["value"], "C": 100},
        "instances": {"of": [2, 3]},
        "zones": write_shapes(tmp_path / "a.geojson", [shape("all", 0, 0, 96, 32)]),
    }
    result = pipeline.run(
        learning_config(save(tmp_path / "a.tif", classes[..., None] * 80), tmp_path / "out", **sections)
    )
    assert np.array_equal(result.classes[:], classes)
    assert [(row["name"], row["instances"]) for row in rows_of(result.path)[:3]] == [("1", "0"), ("2", "5"), ("3", "0")]


def zones_of(tmp_path, zones, **keys):
    config = learning_config(save(tmp_path / "a.tif", np.ones((64, 96, 1), np.uint8)), tmp_path / "out", **keys)
    result = pipeline.run(config | {"instances": {"of": {"above": 0}}, "zones": str(zones)}, overwrite=True)
    return [(row["zone"], int(row["zone_number"]), int(row["pixels"])) for row in rows_of(result.path)]


def test_zones_keep_their_numbers_and_take_their_names_from_a_field(tmp_path, on_threads):
    parcels = [shape(None, 0, 0, 4, 4) | {"properties": {"parcel_id": each}} for each in ("007", "008", 9, None)]
    parcels[1]["geometry"] = None
    path = write_shapes(tmp_path / "a.geojson", parcels)
    assert zones_of(tmp_path, path) == [("1", 1, 16), ("3", 3, 16), ("4", 4, 16)]
    assert zones_of(tmp_path, path, zones_name="parcel_id") == [("007", 1, 16), ("9", 3, 16), ("", 4, 16)]
    with pytest.raises(pipeline.UserError, match=r"zones_name is 'parcel', but the fields .* \['parcel_id'\]"):
        zones_of(tmp_path, path, zones_name="parcel")

    shapes, ids = shapely.to_wkb([shapely.box(0, 0, 4, 4), None, shapely.box(0, 0, 2, 2)]), [np.array([5, 6, 70])]
    with pytest.warns(UserWarning, match="'crs' was not provided"):
        pytest.importorskip("pyogrio.raw").write(
            tmp_path / "a.gpkg", shapes, ids, ["key"], geometry_type="Polygon", layer_options={"FID": "key"}
        )
    assert zones_of(tmp_path, tmp_path / "a.gpkg", zones_name="key") == [("5", 1, 16), ("70", 3, 4)]


def test_imagescope_xml_as_zones_and_as_a_mask(tmp_path, on_threads):
    regions = [
        ('Text="core"', corners(0, 0, 30, 30)),
        ('NegativeROA="1"', corners(5, 5, 15, 15)),
        ("", corners(40, 0, 50, 5)),
    ]
    path = imagescope(tmp_path / "a.xml", Tumor=regions)
    assert zones_of(tmp_path, path) == [("core", 1, 800), ("Tumor", 3, 50)]
    assert zones_of(tmp_path, write_shapes(tmp_path / "a.geojson", [shape("all", 0, 0, 96, 64)]), mask=path) == [
        ("all", 1, 850)
    ]


def test_imagej_rois_as_annotations_zones_and_a_mask(tmp_path, on_threads):
    pixels = np.full((32, 64, 1), 40, np.uint8)
    pixels[:, 32:] = 200
    boxes = {"dark": (2, 2, 18, 18), "pale": (40, 2, 48, 10)}
    rois = [roifile.ImagejRoi.frompoints(np.array(corners(*box)), name=name) for name, box in boxes.items()]
    roifile.roiwrite(path := str(tmp_path / "RoiSet.zip"), rois)
    sections = {"svm": {"annotations": path, "features": ["value"], "C": 1}, "zones": path, "mask": path}
    result = pipeline.run(learning_config(save(tmp_path / "a.tif", pixels), tmp_path / "out", **sections))
    assert result.summary["svm"]["areas"] == {"dark": 256, "pale": 64}
    found = [(row["zone"], row["name"], row["pixels"]) for row in rows_of(result.path) if row["pixels"] != "0"]
    assert found == [("dark", "dark", "256"), ("pale", "pale", "64")]


def test_zones_that_all_miss_a_slide_are_refused(tmp_path, on_threads):
    with pytest.raises(pipeline.UserError, match="lie outside the image"):
        zones_of(tmp_path, write_shapes(tmp_path / "a.geojson", [shape("far", 500, 500)]))
    assert zones_of(
        tmp_path, write_shapes(tmp_path / "b.geojson", [shape("a", 0, 0)]), input={"roi": {"x": [50, 96]}}
    ) == [("a", 1, 0)]


def hectares(south, north, degrees):
    """The area between two parallels of WGS 84, over so many degrees of longitude."""
    e, sines = 0.0818191908426, np.sin(np.radians([south, north]))
    authalic = sines / (1 - (e * sines) ** 2) + np.arctanh(e * sines) / e
    return 6_356_752.314245**2 / 2 * np.radians(degrees) * np.diff(authalic)[0] / 1e4


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:3857"])
def test_each_pixel_of_a_map_has_its_own_area(tmp_path, on_threads, monkeypatch, crs):
    grid = (0.1, 0, 10, 0, -0.1, 60) if crs == "EPSG:4326" else (11131.949079, 0, 1113194.9079, 0, -17000, 8.4e6)
    ys = grid[5] + grid[4] * np.array([0, 10, 190, 200])
    top, below, above, bottom = ys if crs == "EPSG:4326" else np.degrees(np.arctan(np.sinh(ys / 6_378_137)))
    north, south = hectares(below, top, 1), hectares(bottom, above, 1)
    rest = hectares(bottom, top, 2) - north - south
    pixels = np.full((200, 20), 10, np.uint8)
    pixels[:10, :10] = pixels[190:, :10] = 200
    writers.gdal(tmp_path / "a.tif", pixels, crs=crs, transform=grid)
    boxes = [shapely.box(10, below, 11, top), shapely.box(10, bottom, 11, above), shapely.box(11, bottom, 12, top)]
    sections = {
        "zones": write_shapes(tmp_path / "a.geojson", [feature(each) for each in boxes[:2]]),
        "svm": {
            "annotations": write_shapes(
                tmp_path / "b.geojson",
                [feature(each, classification=name) for each, name in zip(boxes, "bba", strict=True)],
            ),
            "features": ["value"],
            "C": 1,
        },
        "meanshift": {"spatial_radius": 1, "min_size": 1},
        "objects": {"scale": 1},
        "kmeans": {"clusters": 2},
        "instances": {"of": {"above": 100}},
    }
    result = pipeline.run(learning_config(tmp_path / "a.tif", tmp_path / "out", **sections))
    near = partial(pytest.approx, rel=1e-5)
    assert [float(row["area_ha"]) for row in rows_of(result.path) if row["layer"] == "instances"] == near(
        [north, south]
    )
    assert table_of(result, "instances")["area_ha"] == near([north, south])
    assert table_of(result, "objects")["area_m2"] / 1e4 == near([north, rest, south])
    for areas in (result.summary["kmeans"]["areas_mm2"], result.summary["svm"]["areas_mm2"].values()):
        assert [area / 1e10 for area in areas] == near([rest, north + south])

    def exported(column, *options):
        assert main(["export", str(result.path), "--to", str(tmp_path / "a.csv"), *options]) == 0
        return [float(row[column]) for row in csv.DictReader((tmp_path / "a.csv").read_text().splitlines())]

    assert exported("area_ha", "--layer=clusters") == near([rest, north + south])
    assert exported("area_ha", "--layer=classes", "--roi=y=190:200,x=5:20") == near([south, south / 2])
    assert exported("area_ha", "--layer=objects", "--scale=0") == near([north, rest, south])
    assert exported("position_y", "--layer=instances") == near([ys[:2].mean(), ys[2:].mean()])

    monkeypatch.setitem(overlaps.BLOCKS, 2, (1, 37, 7))
    (tmp_path / "b.tif").write_bytes((tmp_path / "a.tif").read_bytes())
    config = learning_config(tmp_path / "[ab].tif", tmp_path / "batch", compute={"chunk": 16}, **sections)
    other = pipeline.run(config).results["a"]
    for name in ("zones.csv", "objects.parquet/part-0000000.parquet", "instances.parquet/part-0000000.parquet"):
        assert (other.path / name).read_bytes() == (result.path / name).read_bytes()
    assert other.summary["kmeans"] == result.summary["kmeans"]
    row, _ = csv.DictReader((tmp_path / "batch" / "summary.csv").read_text().splitlines())
    assert [float(row[name]) for name in ("ha_b", "ha_cluster_2")] == near([north + south] * 2)
    assert f"{float(row['ha_b']):,.0f}" in (result.path / "report.html").read_text()


def test_a_device_adds_up_the_ground_the_stains_and_the_formulas_of_a_zone(tmp_path, on_threads, monkeypatch, device):
    pixels = np.moveaxis(stained(0)[0], -1, 0)
    path = writers.gdal(tmp_path / "a.tif", pixels, crs="EPSG:4326", transform=(0.1, 0, 10, 0, -0.1, 60))
    triangle = shapely.Polygon([(10.2, 59.9), (15, 59), (11, 56)])
    sections = {
        "input": {"stains": "hdab", "derive": {"ratio": "c0 / (c2 - 100)"}},
        "measure": {"channels": ["ratio", "dab"]},
        "mask": {"channel": 0, "above": 60},
        "kmeans": {"clusters": 3},
        "instances": {"of": {"channel": 1, "above": "auto"}},
        "zones": write_shapes(tmp_path / "a.geojson", [feature(triangle), feature(triangle.envelope)]),
    }
    whole = pipeline.run(learning_config(path, tmp_path / "whole", **sections))
    monkeypatch.setattr("pipeline.methods.zones.sums._MOST_VALUES", {False: 1500, True: 1500})
    result = pipeline.run(learning_config(path, tmp_path / "out", compute={"device": device, "chunk": 33}, **sections))
    assert all(float(row["area_ha"]) for row in rows_of(whole.path) if row["layer"] == "instances")
    assert (result.path / "zones.csv").read_bytes() == (whole.path / "zones.csv").read_bytes()


def test_a_least_area_is_measured_where_each_instance_lies(tmp_path, on_threads):
    pixels = np.zeros((200, 20), np.uint8)
    pixels[:11, :10] = pixels[191:, :10] = 1  # 110 pixels of about 700,000 ha in all, and 90 of 850,000 ha
    path = writers.gdal(tmp_path / "a.tif", pixels, crs="EPSG:4326", transform=(0.1, 0, 10, 0, -0.1, 60))
    large = learning_config(path, tmp_path / "large", instances={"of": {"above": 0}, "min_size": "800000ha"})
    assert table_of(pipeline.run(large), "instances")["size"].tolist() == [90]

    result = pipeline.run(learning_config(path, tmp_path / "all", instances={"of": {"above": 0}}))
    for name in ("b.csv", "b.geojson", "b.tif"):
        options = ["--layer=instances", "--min-area=800000ha", f"--to={tmp_path / name}"]
        assert main(["export", str(result.path), *options]) == 0
    assert [row["label"] for row in csv.DictReader((tmp_path / "b.csv").read_text().splitlines())] == ["2"]
    assert [each["properties"]["label"] for each in json.loads((tmp_path / "b.geojson").read_text())["features"]] == [2]
    assert np.unique(tifffile.imread(tmp_path / "b.tif")).tolist() == [0, 2]


def test_the_areas_of_a_global_grid_add_up_to_the_earth(tmp_path, on_threads):
    pixels = np.ones((91, 180), np.uint8)  # the first and last rows are centred on the poles
    path = writers.gdal(tmp_path / "a.tif", pixels, crs="EPSG:4326", transform=(2, 0, -1, 0, -2, 91))
    config = learning_config(path, tmp_path / "out", instances={"of": {"above": 0}})
    assert table_of(pipeline.run(config), "instances")["area_ha"] == pytest.approx([hectares(-90, 90, 360)], rel=2e-4)
    config["input"]["pixel_size"] = "100m"
    assert table_of(pipeline.run(config, overwrite=True), "instances")["area_ha"] == pytest.approx([pixels.size])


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
