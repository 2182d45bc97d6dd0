"""Exports, opened by the libraries that they are for."""

import csv
import json
import resource
import shutil
import warnings
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pytest
import rasterio
import rasterio.shutil
import shapely
import tifffile
from skimage.graph import RAG

import pipeline
from pipeline.cli import main
from pipeline.export import gis, touching
from tests.export.test_export import MAP, NAMES, export, noise, rasterize, refusal, regions_of
from tests.support.results import blocks, result_of, run_on_threads, save_shapes

anndata, geopandas, pandas = map(pytest.importorskip, ("anndata", "geopandas", "pandas"))
cogeo = pytest.importorskip("rio_cogeo")

MARKERS = ["DAPI", "HLA-A/B", "=CD3"]
ZONES = {
    "=left": shapely.box(4, 4, 40, 60),
    'a "b",\nc': shapely.Point(60, 30).buffer(15),
    "bare": shapely.box(0, 0, 1, 1),
}


def save_markers(path, shape, seed, names=MARKERS):
    """Overlapping bright balls in the first channel, on pixels of 0.5 µm and planes of 2 µm."""
    rng = np.random.default_rng(seed)
    centres = rng.random((25, len(shape))) * shape
    distances = np.linalg.norm(np.indices(shape).T[..., None, :] - centres, axis=-1).min(axis=-1).T
    channels = dict(zip(MARKERS, rng.integers(0, 200, (3, *shape), np.uint16), strict=True))
    channels["DAPI"][distances < 6] += 1000
    channels["=CD3"][..., :30] = 0
    sizes = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 2.0}
    metadata = {"axes": "C" + "ZYX"[-len(shape) :], "Channel": {"Name": names}, **sizes}
    pixels = np.stack([channels.get(name, channels["DAPI"]) for name in names])
    tifffile.imwrite(path, pixels, photometric="minisblack", metadata=metadata)
    return str(path)


def run(source, output, **sections):
    instances = {"of": {"channel": "DAPI", "above": 500}, "diameter": 10}
    return run_on_threads(output, input=source, **{"instances": instances} | sections)


@pytest.fixture(scope="module", params=[(64, 80), (6, 64, 80)], ids=["2-D", "3-D"])
def folder(request, tmp_path_factory):
    """The result of a crop, with cells, clusters, grades and zones. Some cells have no cytoplasm."""
    folder = tmp_path_factory.mktemp("markers")
    save_shapes(folder / "drawn.geojson", [(shape, {"name": name}) for name, shape in ZONES.items()])
    source = {"path": save_markers(folder / "a.ome.tif", request.param, 0), "roi": {"y": [3, 64], "x": [5, 80]}}
    sections = {"kmeans": {"clusters": 3}, "measure": {"channels": ["DAPI"]}, "zones": str(folder / "drawn.geojson")}
    sections["cells"] = {"grow": 2, "within": {"channel": "=CD3", "above": 100}}
    sections["positive"] = {"hla": {"channel": "HLA-A/B", "above": [90, 100, 110]}}
    return run(source, folder / "out", **sections)


def table_of(folder, *options, layer="cells"):
    return pandas.read_csv(export(folder, "a.csv", "--layer", layer, *options), float_precision="round_trip")


def touching_pairs(labels):
    return {pair for a, b in RAG(labels, connectivity=1).edges if a and b for pair in ((a, b), (b, a))}


def pairs_in(data):
    graph, labels = data.obsp["spatial_connectivities"], data.obs["label"].to_numpy()
    assert graph.has_canonical_format and (graph.data == 1).all()
    return set(zip(*(labels[rows].tolist() for rows in graph.nonzero()), strict=True))


@pytest.mark.parametrize("options", [(), ("--roi", "y=20:50,x=30:70", "--min-area", "60")], ids=["all", "part"])
def test_anndata_has_the_table_the_positions_and_the_graph(folder, monkeypatch, options):
    monkeypatch.setattr(touching, "_BLOCKS", {2: (1, 16, 24), 3: (4, 16, 24)})
    monkeypatch.setattr(touching, "_ROWS", 4)
    table = table_of(folder, *options)
    with warnings.catch_warnings(action="error"):
        data = anndata.read_h5ad(export(folder, "a.h5ad", "--layer", "cells", *options))
    means = [f"mean_{name}" for name in MARKERS]
    assert list(data.var_names) == MARKERS and np.array_equal(data.X, table[means])
    assert list(data.obs_names) == table["label"].astype(str).tolist()
    assert list(data.obs) == [name.replace("/", "_") for name in table if name not in means]
    assert np.array_equal(data.obs.astype(float), table.drop(columns=means), equal_nan=True)
    assert list(data.obs["cluster"].cat.categories) == sorted(set(table["cluster"]))
    assert len(data.uns["cluster_colors"]) == table["cluster"].nunique()

    labels = pipeline.Result(folder).cells[:]
    corners, sides = {"x": 5, "y": 3, "z": 0}, {"x": 0.5, "y": 0.5, "z": 2}
    places = [(table[f"centroid_{axis}"] + 0.5 + corners[axis]) * sides[axis] for axis in "xyz"[: labels.ndim]]
    assert np.allclose(data.obsm["spatial"], np.transpose(places)) and data.uns["spatial_unit"] == "micrometre"
    expected = {pair for pair in touching_pairs(labels) if set(pair) <= set(table["label"])}
    assert expected and pairs_in(data) == expected
    assert options or np.array_equal(data.obsp["spatial_connectivities"].getnnz(axis=1), table["neighbours"])


def test_a_batch_is_one_anndata_whose_channels_are_matched_by_name(tmp_path, capsys):
    for seed, (stem, names) in enumerate({"a": MARKERS, "b": MARKERS[::-1]}.items()):
        save_markers(tmp_path / f"{stem}.ome.tif", (40, 50), seed, names)
    study = run({"path": str(tmp_path / "*.ome.tif")}, tmp_path / "out")
    data = anndata.read_h5ad(export(study, "all.h5ad", "--layer", "instances"))
    assert data.obs_names.is_unique and list(data.obs["stem"].cat.categories) == ["a", "b"]
    pairs = 0
    for stem in "ab":
        own, table = data[data.obs["stem"] == stem], table_of(study / stem, layer="instances")
        assert set(own.obs["input"]) == {str(tmp_path / f"{stem}.ome.tif")}
        assert np.array_equal(own.X, table[[f"mean_{name}" for name in data.var_names]])
        assert pairs_in(own) == touching_pairs(pipeline.Result(study / stem).instances[:])
        pairs += len(pairs_in(own))
    assert data.obsp["spatial_connectivities"].nnz == pairs > 0
    assert "name one result" in refusal(capsys, study, "all.gpkg", "--layer", "instances")

    save_markers(tmp_path / "c.ome.tif", (40, 50), 2, ["DAPI", "HLA-A/B", "CD8"])
    run({"path": str(tmp_path / "*.ome.tif")}, study)
    assert "differ in their channels (=CD3, CD8)" in refusal(capsys, study, "b.h5ad", "--layer", "instances")


def test_no_instances_give_files_with_no_rows(tmp_path):
    source = {"path": save_markers(tmp_path / "a.ome.tif", (20, 20), 0)}
    folder = run(source, tmp_path / "out", instances={"of": {"channel": "DAPI", "above": 5000}}, kmeans={"clusters": 2})
    assert anndata.read_h5ad(export(folder, "a.h5ad", "--layer", "instances")).shape == (0, 3)
    assert geopandas.read_parquet(export(folder, "a.geoparquet", "--layer", "instances")).empty


@pytest.mark.parametrize("folder", [(64, 80)], indirect=True)
@pytest.mark.parametrize("name", ["a.h5ad", "a.geoparquet"])
def test_no_room_keeps_the_earlier_file(folder, capsys, name):
    earlier = export(folder, name, "--layer", "instances").read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for share in (0.1, 0.99):
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(share * len(earlier)), limits[1]))
        try:
            status = main(["export", str(folder), "--layer", "instances", "--to", str(folder.parent / name)])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert status == 1 and "File too large" in capsys.readouterr().err
        assert (folder.parent / name).read_bytes() == earlier


def test_geoparquet_has_the_table_and_no_crs_for_pixels(folder):
    found = geopandas.read_parquet(export(folder, "a.geoparquet", "--layer", "cells"))
    table = table_of(folder).set_index("label", drop=False)
    columns = [name for name in table if not name.startswith(("centroid_", "min_", "max_"))]
    assert found.crs is None and np.array_equal(found[columns], table.loc[found["label"], columns], equal_nan=True)
    labels = pipeline.Result(folder).cells[:].reshape(-1, 61, 75)
    last = found[found["z"] == 5] if len(labels) > 1 else found
    pairs = zip(last["label"], last.geometry, strict=True)
    assert np.array_equal(rasterize(pairs, (61, 75), (1, 0, 5, 0, 1, 3)), labels[-1])


@pytest.mark.parametrize("crs", ["EPSG:32618", "EPSG:4326", "+proj=laea +lat_0=47 +lon_0=11 +datum=WGS84"])
def test_geoparquet_lies_on_the_map(tmp_path, crs):
    classes = noise((30, 40))
    facts = MAP | {"crs": rasterio.CRS.from_user_input(crs).to_string()}
    folder = result_of(tmp_path, names=NAMES, classes=classes, facts=facts)
    found = geopandas.read_parquet(export(folder, "a.geoparquet", "--layer", "classes"))
    assert found.crs == crs and found["class_name"].tolist() == list(NAMES.values())
    pairs = zip(found["label"], found.geometry, strict=True)
    assert np.array_equal(rasterize(pairs, classes.shape, MAP["transform"]), classes)


@pytest.mark.parametrize(("dtype", "last"), [(np.uint8, 7), (np.uint16, 311), (np.uint32, 70_000)])
def test_a_geotiff_is_a_cog_with_names_and_colours(tmp_path, dtype, last):
    names = {1: NAMES[1], 2: "<a & b>", last: NAMES[7]}
    classes = np.array([0, *names], dtype)[blocks((1100, 530), 37) % 4]
    folder = result_of(tmp_path, names=names, classes=classes, facts=MAP)
    path = export(folder, "a.tif", "--layer", "classes")
    assert cogeo.cog_validate(path, strict=True) == (True, [], [])
    with rasterio.open(path) as dataset:
        assert np.array_equal(dataset.read(1), classes) and dataset.overviews(1) == [2, 4]
        assert np.array_equal(dataset.read(1, out_shape=(550, 265)), classes[::2, ::2])
        assert {value: dataset.tags(1)[f"NAME_{value}"] for value in names} == names
        assert dataset.tags(1)[f"COLOUR_{last}"] == "#009e73"
        assert dtype == np.uint32 or dataset.colormap(1)[last] == (0, 158, 115, 255)


def test_gdal_reads_the_names_of_classes_until_the_file_is_replaced(tmp_path):
    classes = noise((30, 40))
    folder = result_of(tmp_path, names=NAMES, classes=classes, regions=regions_of(classes), facts=MAP)
    path = export(folder, "a.tif", "--layer", "classes")
    rasterio.shutil.copy(path, tmp_path / "a.vrt", driver="VRT")  # rasterio has no call for GDAL's category names
    categories = ElementTree.parse(tmp_path / "a.vrt").findall(".//Category")
    assert {value: each.text for value, each in enumerate(categories) if each.text} == NAMES

    assert cogeo.cog_validate(export(folder, "a.tif"), strict=True)[0]
    assert not (tmp_path / "a.tif.aux.xml").exists()


@pytest.mark.parametrize("name", ["a.geojson", "a.gpkg", "a.geoparquet"])
def test_zones_are_shapes_with_their_numbers(folder, name):
    path = export(folder, f"zones-{name}", "--layer", "zones")
    found = (geopandas.read_parquet if name == "a.geoparquet" else geopandas.read_file)(path).set_index("zone_number")
    assert found["zone"].tolist() == list(ZONES)
    assert shapely.equals_exact(found.geometry.to_numpy(), list(ZONES.values())).all()
    with (folder / "zones.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        zone = found.loc[int(row["zone_number"])]
        for column in set(row) - {"zone", "layer", "name", "zone_number"}:
            field = column if column in ("count", "zone_pixels") else f"{column}_{row['name']}"
            field = "count_cells" if (column, row["name"]) == ("count", "cells") else field
            if row[column]:
                assert zone[field] == float(row[column])
            elif column != "count":
                assert pandas.isna(zone.get(field))
    assert found["count"][1] > 0 and "instance_fraction_cluster 1" in found and "count_cluster 1" not in found
    assert [name for name in found if name.endswith("_hla")] == [
        "instances_hla",
        "instance_fraction_hla",
        "h_score_hla",
    ]


def test_zones_are_on_the_map_of_the_scene_and_must_not_have_changed(tmp_path, capsys):
    grid = {"crs": "EPSG:32618", "transform": rasterio.Affine(30, 0, 500_000, 0, -30, 4_000_000)}
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", 40, 30, 1, dtype="uint8", **grid) as scene:
        scene.write(noise((1, 30, 40)))
    parcels = [shapely.box(500_060, 3_999_400, 500_660, 3_999_700), None, shapely.box(0, 0, 30, 30)]
    drawn = tmp_path / "parcels.gpkg"
    geopandas.GeoDataFrame({"id": ["007", "8", "NA"]}, geometry=parcels, crs=grid["crs"]).to_crs(4326).to_file(drawn)
    sections = {"instances": {"of": {"channel": 0, "above": 5}}, "zones": str(drawn), "zones_name": "id"}
    folder = run({"path": str(tmp_path / "a.tif")}, tmp_path / "out", **sections)
    shutil.move(shutil.copy(drawn, tmp_path / "copy"), drawn)
    found = geopandas.read_file(export(folder, "a.gpkg", "--layer", "zones"))
    assert found.crs == grid["crs"] and found.geometry[0].equals_exact(parcels[0], 1e-3)
    assert found[["zone", "zone_number", "zone_pixels"]].to_numpy().tolist() == [["007", 1, 200], ["NA", 3, 0]]

    assert "give only --layer and --to" in refusal(capsys, folder, "b.gpkg", "--layer", "zones", "--split")
    assert "cannot hold" in refusal(capsys, folder, "b.h5ad", "--layer", "zones")
    found.iloc[::-1].to_file(drawn, layer="parcels")
    assert "has changed since the run" in refusal(capsys, folder, "b.gpkg", "--layer", "zones")
    drawn.unlink()
    assert "does not exist" in refusal(capsys, folder, "b.gpkg", "--layer", "zones")
    assert len(pandas.read_csv(export(folder, "a.csv", "--layer", "zones"))) == 2


def test_too_many_fields_for_a_geopackage_are_refused(tmp_path):
    table = pa.table({str(number): [1] for number in range(1999)} | {gis.GEOMETRY: [shapely.Point(0, 0).wkb]})
    with pytest.raises(pipeline.UserError, match="geoparquet"):
        gis.write_features(gis.Features("a", table.schema, iter(table.to_batches()), None, []), tmp_path / "a.gpkg")


def test_phenotypes_of_an_array_are_exported_by_name_and_scored(tmp_path, capsys):
    pixels = np.zeros((40, 60), np.uint8)
    pixels[4::8, 4:30:8] = 120
    pixels[4::8, 36::8] = 240
    sides = {"=dim": shapely.box(0, 0, 32, 40), "bright": shapely.box(32, 0, 60, 40)}
    truth = save_shapes(tmp_path / "a.geojson", [(box, {"classification": name}) for name, box in sides.items()])
    sections = {"instances": {"of": {"channel": 0, "above": 100}}, "cells": {"grow": 1}}
    sections["svm"] = {"over": "cells", "annotations": str(truth), "features": ["mean"], "C": 1}
    folder = run_on_threads(tmp_path / "out", pixels, **sections)
    expected = 5 * (4 * ["=dim"] + 3 * ["bright"])
    data = anndata.read_h5ad(export(folder, "a.h5ad", "--layer", "cells"))
    assert data.obs["class_name"].tolist() == expected and list(data.uns["class_name_colors"]) == ["#e69f00", "#56b4e9"]
    assert geopandas.read_parquet(export(folder, "a.geoparquet", "--layer", "cells"))["class_name"].tolist() == expected

    tifffile.imwrite(tmp_path / "true.tif", blocks(pixels.shape, 1) * (pixels == 240))
    capsys.readouterr()
    assert main(["evaluate", str(folder), "--layer=instances", f"--truth={tmp_path / 'true.tif'}", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["precision"] == 15 / 35
