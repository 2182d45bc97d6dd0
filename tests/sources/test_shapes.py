"""Shapes and label images, placed on an image."""

import gzip
import json
import sys

import numpy as np
import pytest
import shapely
import tifffile
from PIL import Image as Picture

from pipeline.base.errors import UserError
from pipeline.base.geometry import Box, Grid
from pipeline.config.input import InputConfig
from pipeline.sources import open_image
from pipeline.sources.overlay import Overlay
from pipeline.sources.shapes import read_shapes

SQUARE = shapely.box(16, 8, 40, 24)


def feature(geometry, plane=None, **properties):
    shape = shapely.geometry.mapping(geometry) | ({"plane": plane} if plane else {})
    return {"type": "Feature", "geometry": shape, "properties": properties}


def write(path, features, **members):
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features, **members}))
    return str(path)


def blank(folder, shape=(64, 96), **keys):
    with tifffile.TiffWriter(folder / "blank.tif") as tiff:
        pixels = np.zeros(shape, np.uint8)
        tiff.write(pixels, subifds=1, photometric="minisblack")
        tiff.write(pixels[..., ::2, ::2], subfiletype=1, photometric="minisblack")
    return open_image(InputConfig(path=str(folder / "blank.tif"), **keys))


def whole(shapes):
    return shapes.rasterize(Box.of(shapes.shape))


def in_pieces(read, shape, cell):
    grid = Grid(shape, cell)
    out = np.full(shape, -1)
    for box in map(grid.box, range(len(grid))):
        out[box.slices] = read(box)
    return out


@pytest.mark.parametrize("seed", range(5))
def test_polygons_hold_the_pixels_whose_centres_are_inside(tmp_path, seed):
    rng = np.random.default_rng(seed)
    discs = shapely.buffer(shapely.points(rng.uniform(-10, 100, (3, 8, 2))), rng.uniform(3, 25, (3, 8)))
    polygons = [shapely.union_all(row[:5]) - shapely.union_all(row[5:]) for row in discs]
    shapes = read_shapes(write(tmp_path / "a.geojson", list(map(feature, polygons))), blank(tmp_path).info)
    y, x = np.indices((64, 96)) + 0.5
    expected = np.max([n * shapely.contains_xy(polygon, x, y) for n, polygon in enumerate(polygons, 1)], axis=0)
    assert np.array_equal(whole(shapes)[0], expected)
    assert np.array_equal(in_pieces(shapes.rasterize, shapes.shape, (1, 7, 13))[0], expected)
    assert np.array_equal(shapes.cover(Box.of(shapes.shape))[0], expected > 0)


def test_points_and_lines_hold_the_pixels_that_they_meet(tmp_path):
    geometries = [
        shapely.MultiPoint([(3.9, 2.1), (-1, 5), (95.5, 63.5)]),
        shapely.LineString([(-1e12, 10.5), (1e12, 10.5)]),
        shapely.GeometryCollection([shapely.MultiLineString([[(20.5, 20.5), (40.5, 40.5)]]), shapely.Point(0, 0)]),
        shapely.LineString([(500, 500), (600, 600)]),
    ]
    shapes = read_shapes(write(tmp_path / "a.geojson", list(map(feature, geometries))), blank(tmp_path).info)
    expected = np.zeros((64, 96), int)
    expected[[2, 63], [3, 95]], expected[10], expected[0, 0] = 1, 2, 3
    expected[np.arange(20, 41), np.arange(20, 41)] = 3
    assert np.array_equal(whole(shapes)[0], expected)
    assert np.array_equal(in_pieces(shapes.rasterize, shapes.shape, (1, 5, 9))[0], expected)
    assert shapes.bounds(3).size == 0


QUPATH = {
    "0.2": [feature(SQUARE, classification={"name": "Tumör", "colorRGB": -1}) | {"id": "PathAnnotationObject"}],
    "0.3": feature(SQUARE, object_type="annotation", classification={"name": "Tumör", "colorRGB": -1}),
    "0.4": {
        "type": "FeatureCollection",
        "features": [feature(SQUARE, objectType="annotation", classification={"name": "Tumör", "color": [1, 2, 3]})],
    },
}


@pytest.mark.parametrize("version", QUPATH)
@pytest.mark.parametrize(("name", "encoding"), [("a.geojson", "utf-8-sig"), ("a.geojson.gz", "utf-8")])
def test_qupath_shapes_follow_level_and_roi_with_no_geo_extra(tmp_path, monkeypatch, version, name, encoding):
    for module in ("rasterio", "rasterio.warp", "pyogrio"):
        monkeypatch.setitem(sys.modules, module, None)
    text = json.dumps(QUPATH[version], ensure_ascii=False).encode(encoding)
    (tmp_path / name).write_bytes(gzip.compress(text) if name.endswith("gz") else text)
    shapes = read_shapes(str(tmp_path / name), blank(tmp_path, level=1, roi={"y": (2, 30), "x": (5, 40)}).info)
    assert shapes.classes == ["Tumör"]
    assert shapes.geometries[0].equals(shapely.box(3, 2, 15, 10))
    assert whole(shapes).sum() == whole(shapes)[0, 2:10, 3:15].sum() == 8 * 12


def test_classes(tmp_path):
    info = blank(tmp_path).info
    named = [{"names": ["Tumor", "Positive"]}, {"name": "Ignore*"}, None, "Stroma"]
    path = write(tmp_path / "a.geojson", [feature(SQUARE, classification=value) for value in named])
    assert read_shapes(path, info).classes == ["Tumor: Positive", None, None, "Stroma"]
    path = write(tmp_path / "a.geojson", [feature(SQUARE, kind=value) for value in (3, 4.0, "water ", "", None)])
    assert read_shapes(path, info, "kind").classes == [3, 4, "water", None, None]
    with pytest.raises(UserError, match=r"class_field is 'type'.*'kind'"):
        read_shapes(path, info, "type")


def test_planes_of_a_stack(tmp_path):
    features = [
        feature(shapely.Point(1, 1)),
        feature(shapely.Point(2, 2), objectType="annotation"),
        feature(shapely.Point(3, 3), {"c": -1, "z": 3, "t": 0}, objectType="annotation"),
        feature(shapely.Point(4, 4), {"c": -1, "z": 3, "t": 1}, objectType="annotation"),
    ]
    path = write(tmp_path / "a.geojson", features)
    painted = whole(read_shapes(path, blank(tmp_path, (6, 32, 32)).info))
    assert [np.nonzero(painted == n)[0].tolist() for n in (1, 2, 3, 4)] == [[0, 1, 2, 3, 4, 5], [0], [3], []]
    painted = whole(read_shapes(path, blank(tmp_path, (6, 32, 32), roi={"z": (2, 5)}).info))
    assert [np.nonzero(painted == n)[0].tolist() for n in (1, 2, 3)] == [[0, 1, 2], [], [1]]


@pytest.fixture
def scene(tmp_path):
    rasterio = pytest.importorskip("rasterio")
    grid = rasterio.Affine(8, 6, 650_000, 6, -8, 5_320_000)
    with rasterio.open(tmp_path / "scene.tif", "w", "GTiff", 96, 64, 1, "EPSG:32632", grid, "uint8") as file:
        file.write(np.ones((1, 64, 96), np.uint8))
    return open_image(InputConfig(path=str(tmp_path / "scene.tif"), roi={"x": (10, 90)}))


def on_the_map(scene, crs):
    from rasterio.warp import transform_geom

    a, b, c, d, e, f = scene.raster.transform
    placed = shapely.affinity.affine_transform(SQUARE, [a, b, d, e, c, f])
    return shapely.geometry.shape(transform_geom(scene.info.crs, crs, shapely.geometry.mapping(placed)))


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:3857", "EPSG:32632"])
@pytest.mark.parametrize("suffix", [".geojson", ".gpkg", ".shp"])
def test_gis_shapes_are_reprojected(tmp_path, scene, crs, suffix):
    raw = pytest.importorskip("pyogrio.raw")
    path = str(tmp_path / f"a{suffix}")
    raw.write(
        path, shapely.to_wkb([on_the_map(scene, crs)]), [np.array([7])], ["id7"], crs=crs, geometry_type="Polygon"
    )
    shapes = read_shapes(path, scene.info, "id7")
    assert shapes.classes == [7]
    assert whole(shapes).sum() == whole(shapes)[0, 8:24, 6:30].sum() == 16 * 24
    with pytest.raises(UserError, match="the image has no CRS"):
        read_shapes(path, blank(tmp_path).info)


def test_geojson_with_no_crs_on_a_scene(tmp_path, scene, monkeypatch):
    path = write(tmp_path / "a.geojson", [feature(on_the_map(scene, "EPSG:4326"))])
    from_qupath = write(tmp_path / "b.geojson", [feature(SQUARE, objectType="annotation")])
    assert whole(read_shapes(path, scene.info)).sum() == 16 * 24
    assert np.array_equal(whole(read_shapes(path, scene.info)), whole(read_shapes(from_qupath, scene.info)))
    with pytest.raises(UserError, match="names no CRS"):
        read_shapes(write(tmp_path / "c.geojson", [feature(on_the_map(scene, "EPSG:32632"))]), scene.info)
    monkeypatch.setitem(sys.modules, "rasterio.warp", None)
    with pytest.raises(UserError, match="needs the geo extra"):
        read_shapes(path, scene.info)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "7",
        '{"a": 1}',
        '{"type": "FeatureCollection", "features": [{"type": "Feature", "geometry"',
        '[{"type": "Polygon", "coordinates": [[[0, 0], [1, 1]]]}]',
        '{"type": "Point", "coordinates": [Infinity, 0]}',
        '{"type": "Point", "coordinates": ["a", 0]}',
    ],
)
def test_bad_geojson_names_the_file(tmp_path, text):
    (tmp_path / "bad.geojson").write_text(text)
    with pytest.raises(UserError, match=r"bad\.geojson"):
        read_shapes(str(tmp_path / "bad.geojson"), blank(tmp_path).info)


@pytest.mark.parametrize("shape", [(64, 96), (16, 24), (21, 32), (192, 288)])
def test_an_overlay_at_any_scale(tmp_path, shape):
    labels = np.random.default_rng(0).integers(0, 1000, shape, np.uint16)
    Picture.fromarray(labels).save(tmp_path / "labels.png")
    image = blank(tmp_path, (5, 64, 96), level=1, roi={"x": (7, 40)})
    rows, columns = (((np.arange(n) + 0.5) * m / n).astype(int) for m, n in zip(shape, (32, 48), strict=True))
    found = in_pieces(Overlay(str(tmp_path / "labels.png"), image).read, image.info.shape, (2, 11, 9))
    assert (found == labels[rows][:, columns][:, 7:40]).all()


def test_an_overlay_gives_stored_values_and_refuses_what_does_not_fit(tmp_path):
    image, box = blank(tmp_path), Box.of((64, 96))
    labels = np.random.default_rng(0).integers(0, 4, (64, 96), np.uint8)
    picture = Picture.fromarray(labels)
    picture.putpalette([255, 255, 255, 255, 0, 0, 0, 255, 0, 0, 0, 0])
    for name in ("palette.png", "palette.tif"):
        picture.save(tmp_path / name)
        assert np.array_equal(Overlay(str(tmp_path / name), image).read(box)[0], labels)
    picture.convert("RGB").save(tmp_path / "colour.png")
    with pytest.raises(UserError, match="in colour"):
        Overlay(str(tmp_path / "colour.png"), image).read(box)
    Picture.fromarray(labels.T).save(tmp_path / "turned.png")
    with pytest.raises(UserError, match="proportions differ"):
        Overlay(str(tmp_path / "turned.png"), image)
