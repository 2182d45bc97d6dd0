"""Files that have tripped other programs: each gives the right value, or a message where it cannot."""

import base64
import json
import logging
import struct

import dask.array
import imagecodecs
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image as Picture
from PIL import ImageCms

import pipeline
from pipeline.base.errors import UserError
from pipeline.cli import main
from pipeline.sources.units import real_unit
from tests.sources import writers
from tests.support.images import patches
from tests.support.learning_runs import learning_config
from tests.support.runs import config_for, table_of
from tests.support.sources import image_of, read, write_omezarr
from tests.support.stripes import shape, write_shapes

RGB = patches(np.random.default_rng(0), (64, 64), 3)
RIGHT = np.tile(np.arange(64) >= 32, (64, 1))
TOP = np.tile(np.arange(64)[:, None] < 16, (1, 64))
GRID = writers.UTM["transform"]
NOISE = np.random.default_rng(0).integers(-20, 21, (64, 64))


def halves(left, right, dtype, fill=None):
    """With `fill` in the top 16 rows."""
    picture = np.where(RIGHT, right, left).astype(dtype)
    picture[TOP] = picture[TOP] if fill is None else fill
    return picture


def geotiff(path, pixels, scale=(10, 10, 0), corner=(500_000, 5_000_000), keys=(3072, 32633, 3076, 9001), tags=()):
    """By hand, so that it can hold what GDAL would not write. `keys` are GeoKeys and their values, in turn."""
    pairs = [(1024, 1), (1025, 1), *zip(keys[::2], keys[1::2], strict=True)]
    directory = [1, 1, 0, len(pairs), *(word for key, value in pairs for word in (key, 0, 1, value))]
    tags = [*tags, (34735, "H", len(directory), directory)]
    tags += [(33550, "d", 3, scale), (33922, "d", 6, (0, 0, 0, *corner, 0))] if scale else []
    tifffile.imwrite(path, pixels, metadata=None, extratags=tags)
    return path


def svs(path, tiles, **options):
    description = "Aperio Image Library v10\r\n64x64 (32x32)|AppMag = 20|MPP = 0.5"
    options |= {"shape": (64, 64, 3), "dtype": "u1", "tile": (32, 32), "photometric": "rgb", "metadata": None}
    tifffile.imwrite(path, tiles, description=description, **options)
    return path


def run(path, **sections):
    return pipeline.run(config_for(path, path.parent / "out", **sections), overwrite=True)


def masked(path, **keys):
    return ~read(image_of(path, **keys), (1, 23, 31))[1][0]


def info_of(path, capsys):
    assert main(["info", str(path), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def warnings_in(caplog):
    found = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    caplog.clear()
    return "\n".join(found)


@pytest.fixture(params=["geo", "no extra"])
def has_gdal(request, without):
    if request.param == "geo":
        return bool(pytest.importorskip("rasterio"))
    without("rasterio")
    return False


@pytest.fixture
def learn(tmp_path):
    """Trains on one file whose halves are two classes, and gives a function that classifies another."""
    Picture.fromarray(halves(1, 2, np.uint8)).save(tmp_path / "labels.png")

    def train(path):
        svm = {"annotations": str(tmp_path / "labels.png"), "samples": 50, "features": ["value"]}
        model = pipeline.run(learning_config(path, tmp_path / "model", svm=svm)).path / "model.npz"
        config = lambda other, keys: learning_config(other, tmp_path / "out", svm={"model": model}, input=keys)  # noqa: E731
        return lambda other, **keys: pipeline.run(config(other, keys), overwrite=True).classes[:]

    return train


@pytest.mark.parametrize("named", [True, False])
def test_an_axis_of_channels_has_no_alpha(tmp_path, named, caplog):
    planes = np.stack([halves(100 * c, 900 + 100 * c, np.uint16) for c in (1, 2, 3)] + [np.zeros((64, 64), np.uint16)])
    planes[3, 20:30, 10:20] = 3000
    path, metadata = tmp_path / "a.tif", {"axes": "CYX"} if named else {}
    tifffile.imwrite(path, planes, photometric="rgb", planarconfig="separate", metadata=metadata)
    table = table_of(run(path, input={} if named else {"axes": "cyx"}))
    means = np.transpose([table[f"mean_{c}"] for c in range(4)]).tolist()
    assert means == [[100, 200, 300, 0], [1000, 1100, 1200, 0], [100, 200, 300, 3000]] and table["size"].sum() == 4096
    assert "alpha" not in warnings_in(caplog)
    assert image_of(path).info.channels == (4 if named else 3)
    assert named or "set input.axes to cyx" in warnings_in(caplog)


@pytest.mark.parametrize(
    ("text", "dtype", "fill"),
    [
        ("-3.40282e+38", "f4", np.finfo("f4").min),
        ("-3.4028235e+38", "f4", np.finfo("f4").min),
        ("-3.40282346638529e+038", "f4", np.finfo("f4").min),
        ("3.40282e+38", "f4", np.finfo("f4").max),
        ("-1.79769e+308", "f8", np.finfo("f8").min),
        ("-3.4e+38", "f8", np.float32(-3.4e38)),
        ("9.96921e+36", "f4", 9.969209968386869e36),
        ("-9999.0", "i2", -9999),
        (" -9999 ", "f4", -9999),
        ("-1.#INF", "f4", -np.inf),
        ("1.#QNAN", "f4", np.nan),
        ("18446744073709551615", "u8", 2**64 - 1),
    ],
)
def test_spellings_of_nodata(tmp_path, has_gdal, text, dtype, fill):
    path = geotiff(tmp_path / "a.tif", halves(100, 200, dtype, fill), tags=[(42113, "s", None, text)])
    assert np.array_equal(masked(path), TOP)
    if text == "-3.40282e+38" and has_gdal:
        assert np.array_equal(run(path).regions[:], np.where(TOP, 0, 1 + RIGHT))


def test_zarr_as_gdal_writes_it(tmp_path):
    path = writers.gdal(tmp_path / "a.zarr", halves(100, 200, "i2", -9999), "Zarr", nodata=-9999, **writers.UTM)
    for each in (path, path / "a"):
        info = image_of(each).info
        assert np.array_equal(masked(each), TOP)
        assert (info.crs, info.transform, info.pixel_size) == ("EPSG:32633", GRID, (1e7, 1e7))


@pytest.mark.parametrize(
    ("options", "attributes", "is_masked"),
    [
        ({"zarr_format": 2, "fill_value": -9999}, {"_ARRAY_DIMENSIONS": ["y", "x"]}, True),
        ({"dimension_names": ["lat", "lon"]}, {"_FillValue": -9999}, True),
        ({}, {"_FillValue": base64.b64encode(struct.pack("<d", -9999)).decode()}, True),
        ({}, {"missing_value": -9999}, True),
        ({"zarr_format": 2, "fill_value": 0}, {"_ARRAY_DIMENSIONS": ["y", "x"]}, False),
    ],
)
def test_zarr_as_xarray_writes_it(tmp_path, options, attributes, is_masked):
    zarr.create_array(tmp_path / "a", data=halves(0, 200, "i2", -9999), attributes=attributes, **options)
    assert np.array_equal(masked(tmp_path / "a"), TOP & is_masked)


def test_zarr_with_a_grid_mapping(tmp_path):
    group, wkt = zarr.open_group(tmp_path), pytest.importorskip("rasterio").CRS.from_epsg(32633).to_wkt()
    group.create_array("a", data=RGB[..., 0], dimension_names=["y", "x"], attributes={"grid_mapping": "spatial_ref"})
    group.create_array("spatial_ref", data=np.array(0), attributes={"crs_wkt": wkt})
    group.create_array("x", data=500_005.0 + 10 * np.arange(64))
    group.create_array("y", data=4_999_995.0 - 10 * np.arange(64))
    image = image_of(tmp_path / "a")
    assert (image.info.crs, image.info.transform, len(image.raster.files)) == ("EPSG:32633", GRID, 4)


def test_nan_in_lerc(tmp_path, without, caplog):
    path = writers.gdal(tmp_path / "a.tif", halves(1, 2, "f4", np.nan), compress="lerc", **writers.UTM)
    assert np.array_equal(masked(path), TOP) and not warnings_in(caplog)
    without("rasterio")
    image_of(path)
    assert "NaN are read as 0" in warnings_in(caplog)


def test_side_files(tmp_path, without, caplog):
    with pytest.importorskip("rasterio").Env(GDAL_TIFF_INTERNAL_MASK=False):
        with_mask = writers.gdal(
            tmp_path / "a.tif", RGB[..., 0], edit=lambda file: file.write_mask(~TOP), **writers.UTM
        )
    tifffile.imwrite(tmp_path / "b.tif", RGB)
    (tmp_path / "b.tfw").write_text("10\r\n0\r\n0\r\n-10\r\n500005\r\n4999995\r\n")
    assert np.array_equal(masked(with_mask), TOP)
    info = run(tmp_path / "b.tif").record.image
    assert (info.transform, info.crs) == (GRID, None)
    (tmp_path / "b.tfw").write_text("20\n0\n0\n-20\n500005\n4999995\n")
    with pytest.raises(UserError, match="has changed"):
        pipeline.run(config_for(tmp_path / "b.tif", tmp_path / "out"))
    without("rasterio")
    for name, side_file in (("a.tif", "a.tif.msk"), ("b.tif", "b.tfw")):
        image_of(tmp_path / name)
        assert f"side file {side_file}, which is not read without the geo extra" in warnings_in(caplog)


@pytest.mark.parametrize(
    ("crs", "step", "y", "square_metres", "said"),
    [
        ("EPSG:3857", 1, 8_399_770, 1027, "Web Mercator, whose map areas are 3.99 times"),
        ("EPSG:3395", 1, 8_362_730, 1029, "World Mercator"),
        ("EPSG:4087", 1, 6_679_200, 2055, "Equidistant Cylindrical"),
        ("EPSG:4326", 1e-5, 60, 2546, ""),
        ("EPSG:6933", 1, 6_351_000, 4096, ""),
        ("EPSG:32633", 1, 6_651_000, 4096, ""),
    ],
)
def test_areas_are_on_the_ground(tmp_path, caplog, crs, step, y, square_metres, said):
    """Each scene lies at 60 degrees north."""
    grid = (step, 0, 5e5 * step, 0, -step, y)
    image = image_of(writers.gdal(tmp_path / "a.tif", RGB[..., 0], crs=crs, transform=grid))
    assert 4096 * real_unit(image.info).pixel == pytest.approx(square_metres, rel=0.01)
    assert said in (found := warnings_in(caplog)) and bool(said) == bool(found)
    if crs == "EPSG:3857":
        areas = run(tmp_path / "a.tif", kmeans={"clusters": 2}).summary["kmeans"]["areas_mm2"]
        assert sum(areas) == pytest.approx(square_metres * 1e6, rel=0.002)


def test_areas_that_vary_or_need_the_extra_are_warned_of(tmp_path, caplog, without):
    path = geotiff(tmp_path / "a.tif", RGB, (5000, 5000, 0), (0, 8_399_770), (3072, 3857, 3076, 9001))
    pytest.importorskip("rasterio")
    image_of(path)
    assert "differs by up to 4% from that at the centre" in warnings_in(caplog)
    without("rasterio")
    image_of(path)
    assert "Web Mercator, and its areas are map areas" in warnings_in(caplog)


def test_an_epsg_code_with_another_unit(tmp_path):
    rasterio, warp = pytest.importorskip("rasterio"), pytest.importorskip("rasterio.warp")
    path = geotiff(tmp_path / "a.tif", RGB, corner=(1_640_400, 14_435_000), keys=(3072, 26916, 3076, 9003))
    result = run(path)
    assert result.record.image.pixel_size == pytest.approx((3.048006e6,) * 2)
    assert main(["export", str(result.path), "--to", str(tmp_path / "r.tif")]) == 0
    with rasterio.open(tmp_path / "r.tif") as file:
        corner = warp.transform(file.crs, "EPSG:4326", [file.transform.c], [file.transform.f])
    assert np.ravel(corner) == pytest.approx((-87.00006, 39.74808), abs=1e-5)


@pytest.mark.parametrize(("crs", "metres"), [("EPSG:32633", 10), ("EPSG:2263", 3.048006)])
def test_the_pixel_size_is_in_the_unit_of_the_crs(tmp_path, capsys, crs, metres):
    grid = (10, 0, 500_000, 0, -10, 200_000)
    path = writers.gdal(tmp_path / "a.tif", RGB[..., 0], crs=crs, transform=grid, geotiff_version="1.1")
    assert info_of(path, capsys)["pixel_size"] == pytest.approx([metres * 1e6] * 2)
    assert main(["info", str(path)]) == 0
    assert f"pixel_size:    [{metres}" in (text := capsys.readouterr().out) and "] m\n" in text


@pytest.mark.parametrize(
    ("unit", "size"),
    [*((unit, 0.5) for unit in ("um", "µm", "μm", "micron", "Microns", "micrometre", "micrometers")), ("nm", 500)],
)
def test_spellings_of_units(tmp_path, unit, size):
    group = zarr.open_group(write_omezarr(tmp_path / "a", [RGB[..., 0]], "yx", "0.4", scale=[size] * 2))
    group.attrs["multiscales"] = json.loads(json.dumps(group.attrs["multiscales"]).replace("micrometer", unit))
    sizes = {f"PhysicalSize{axis}{key}": value for axis in "XY" for key, value in (("", size), ("Unit", unit))}
    tifffile.imwrite(tmp_path / "a.ome.tif", RGB, metadata=sizes)
    assert image_of(tmp_path / "a").info.pixel_size == image_of(tmp_path / "a.ome.tif").info.pixel_size == (0.5, 0.5)


def test_a_philips_slide(tmp_path, capsys):
    pytest.importorskip("openslide")
    info = info_of(writers.philips(tmp_path / "a.tiff", RGB), capsys)
    assert (info["levels"], info["pixel_size"]) == (3, [0.25, 0.25])


def test_the_channels_of_a_qptiff_have_names(tmp_path, learn):
    stains = {"DAPI": halves(900, 100, "u2"), "FITC": halves(100, 900, "u2")}
    for path, order in (("a.qptiff", ["DAPI", "FITC"]), ("b.qptiff", ["FITC", "DAPI"])):
        with tifffile.TiffWriter(tmp_path / path) as file:
            for name in order:
                xml = f"<PerkinElmer-QPI-ImageDescription><Name>{name}</Name></PerkinElmer-QPI-ImageDescription>"
                file.write(stains[name], software="PerkinElmer-QPI", description=xml, metadata=None)
        assert image_of(tmp_path / path).info.channel_names == tuple(order)
    classify = learn(tmp_path / "a.qptiff")
    with pytest.raises(UserError, match=r"its channels are \['FITC', 'DAPI'\]"):
        classify(tmp_path / "b.qptiff")
    assert np.array_equal(classify(tmp_path / "b.qptiff", channels=["DAPI", "FITC"]), 1 + RIGHT)


def ome_tiff(path, planes, channels, files=None):
    """One page for each channel, with no UUID at the root. `files` are what each page calls its file."""
    described = "".join(f'<Channel ID="Channel:0:{c}" SamplesPerPixel="1" {each}/>' for c, each in enumerate(channels))
    for c, name in enumerate(files or [path.name] * len(planes)):
        described += f'<TiffData FirstC="{c}" IFD="{c}"><UUID FileName="{name}">urn:uuid:{name}</UUID></TiffData>'
    xml = (
        '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"><Image ID="Image:0">'
        f'<Pixels ID="Pixels:0" DimensionOrder="XYCZT" Type="uint8" SizeX="64" SizeY="64" SizeC="{len(planes)}" '
        f'SizeZ="1" SizeT="1" PhysicalSizeX="0.5" PhysicalSizeY="0.5">{described}</Pixels></Image></OME>'
    )
    tifffile.imwrite(path, planes, photometric="minisblack", description=xml, metadata=None)
    return path


def test_a_renamed_or_copied_ome_tiff_reads_its_own_pixels(tmp_path):
    planes, channels = np.moveaxis(RGB, -1, 0)[:2], ['Name="DAPI"', 'Name="FITC"']
    path = ome_tiff(tmp_path / "new.ome.tif", planes, channels, ["old.ome.tif"] * 2)
    for _ in range(2):
        image = image_of(path)
        assert (image.info.axes, image.info.channel_names, image.info.pixel_size) == (
            "yx",
            ("DAPI", "FITC"),
            (0.5, 0.5),
        )
        assert np.array_equal(read(image)[0][0], RGB[..., :2])
        ome_tiff(tmp_path / "old.ome.tif", planes // 2, channels)
    with pytest.raises(UserError, match=r"missing a file of its set.*one\.ome\.tif"):
        image_of(ome_tiff(tmp_path / "a.ome.tif", planes, channels, ["one.ome.tif", "two.ome.tif"]))


@pytest.mark.parametrize(
    ("channels", "is_rgb"),
    [
        (['Color="-16776961"', 'Color="16711935"', 'Color="65535"'], True),
        (['Color="4278190335"', 'Color="16711680"', 'Color="65280"'], True),
        (['Name="Red"', 'Name="Green"', 'Name="Blue"'], True),
        (['Color="65535"', 'Color="16711935"', 'Color="-16776961"'], False),
    ],
)
def test_ome_channels_that_are_red_green_and_blue(tmp_path, channels, is_rgb):
    path = ome_tiff(tmp_path / "a.ome.tif", np.moveaxis(RGB, -1, 0), channels)
    assert image_of(path).info.rgb == is_rgb
    if "Red" in channels[0]:
        assert np.array_equal(run(path).regions[:], pipeline.segment(RGB, channel_axis=-1, device="cpu"))


def test_aperios_jpeg_2000_of_ycbcr(tmp_path):
    ycbcr = np.asarray(Picture.fromarray(RGB).convert("YCbCr"))
    tiles = (
        imagecodecs.jpeg2k_encode(tile.copy(), codecformat="j2k", mct=False) for tile in writers.tiles_of(ycbcr, 32)
    )
    path = svs(tmp_path / "a.svs", tiles, compression=33003)
    values = read(image_of(path), (1, 23, 31))[0][0].astype(int)
    assert np.abs(values - RGB).max() <= 3
    pytest.importorskip("openslide")
    assert np.abs(values - read(image_of(path, reader="openslide"))[0][0]).max() <= 1


@pytest.mark.parametrize(("offset", "expected", "calibration"), [(-32768, -500, None), (-1024, 32268, ((1, -1024),))])
def test_imagejs_signed_values(tmp_path, offset, expected, calibration):
    stored, metadata = halves(32268, 33468, np.uint16), {"cf": 0, "c0": float(offset), "c1": 1.0}
    tifffile.imwrite(tmp_path / "a.tif", stored, imagej=True, byteorder=">", metadata=metadata)
    result = run(tmp_path / "a.tif")
    assert table_of(result)["mean_0"].tolist() == [expected, expected + 1200]
    assert result.record.image.calibration == calibration


@pytest.mark.parametrize("step", [1, -1])
def test_an_inner_annotation_wins_in_any_order(tmp_path, step):
    picture = np.full((64, 64), 240, np.uint8)
    picture[:, :44], picture[24:40, 14:30] = 160, 60
    tifffile.imwrite(tmp_path / "a.tif", picture)
    shapes = [shape("Tumor", 14, 24, 16, 16), shape("Stroma", 2, 2, 40, 60), shape("Glass", 46, 2, 16, 60)]
    svm = {"annotations": write_shapes(tmp_path / "a.geojson", shapes[::step]), "samples": 200}
    result = pipeline.run(learning_config(tmp_path / "a.tif", tmp_path / "out", svm=svm))
    assert [result.summary["svm"]["classes"][n - 1] for n in result.classes[32][[55, 6, 22]]] == [
        "Glass",
        "Stroma",
        "Tumor",
    ]


def test_a_masked_array_keeps_its_mask():
    picture = halves(100, 200, np.int16, -9999)
    for array in (np.ma.masked_equal(picture, -9999), dask.array.ma.masked_equal(picture, -9999)):
        assert np.array_equal(pipeline.segment(array, device="cpu", chunk=32), np.where(TOP, 0, 1 + RIGHT))
    assert pipeline.segment(np.ma.array(picture), device="cpu").all()


def test_a_run_says_that_it_takes_one_of_several_series(tmp_path, caplog):
    for plane in range(6):
        tifffile.imwrite(tmp_path / "a.tif", RGB[..., 0] + plane, append=True)
    run(tmp_path / "a.tif")
    assert warnings_in(caplog).count("has 6 series, and only series 0 is read: input.series") == 1
    tifffile.imwrite(svs(tmp_path / "a.svs", RGB), RGB[::4, ::4], metadata=None, append="force")
    assert image_of(tmp_path / "a.svs").raster.series == 2 and not warnings_in(caplog)  # a thumbnail is no choice


def test_a_model_warns_of_values_outside_its_range(tmp_path, learn, caplog):
    for name, shift in (("a", 0), ("near", 30), ("far", 20_000)):
        tifffile.imwrite(tmp_path / f"{name}.tif", (halves(1000, 2000, int) + NOISE + shift).astype(np.uint16))
    classify = learn(tmp_path / "a.tif")
    assert np.array_equal(classify(tmp_path / "near.tif"), 1 + RIGHT) and "range" not in warnings_in(caplog)
    classify(tmp_path / "far.tif")
    assert "has 20980 to 22020, and in training had 980 to 2020" in warnings_in(caplog)
    arrays = dict(np.load(tmp_path / "model/model.npz"))  # as the first release wrote it
    training = {key: value for key, value in json.loads(arrays["training"].item()).items() if key != "trained_on"}
    np.savez(tmp_path / "model/model.npz", **arrays | {"training": json.dumps(training)})
    classify(tmp_path / "far.tif")
    assert "has 20980 to 22020, and in training had 980 to 2020" in warnings_in(caplog)


def test_a_model_warns_of_another_scale_or_offset(tmp_path, learn, has_gdal, caplog):
    for name, shift in (("a", 0), ("b", 1000)):
        items = f'<Item name="OFFSET" sample="0" role="offset">{-shift / 1e4}</Item>'
        xml = f'<GDALMetadata>{items}<Item name="SCALE" sample="0" role="scale">0.0001</Item></GDALMetadata>'
        geotiff(
            tmp_path / f"{name}.tif",
            (halves(500, 1300, int) + NOISE + shift).astype("u2"),
            tags=[(42112, "s", None, xml)],
        )
    learn(tmp_path / "a.tif")(tmp_path / "b.tif")
    assert "offset -0.1, which are not applied, and differ from those in training (0.0001 and 0" in warnings_in(caplog)


def test_control_points_are_not_used(tmp_path, has_gdal, caplog):
    points = [word for x in (0, 64) for y in (0, 64) for word in (x, y, 0, 5e5 + 10 * x, 5e6 - 10 * y, 0)]
    info = image_of(geotiff(tmp_path / "a.tif", RGB, None, tags=[(33922, "d", 24, points)])).info
    assert info.transform is None and "control points or RPCs, which are not used" in warnings_in(caplog)


def test_a_negative_y_scale_is_read_as_gdal_does(tmp_path, has_gdal, caplog):
    assert image_of(geotiff(tmp_path / "a.tif", RGB, (10, -10, 0))).info.transform == GRID
    assert "negative y scale" in (said := warnings_in(caplog)) and "GDAL and QGIS place it the other way up" in said


@pytest.mark.parametrize("name", ["a.tif", "a.jpg", "a.png"])
def test_orientation_is_ignored_with_a_warning(tmp_path, caplog, name):
    exif = Picture.Exif()
    exif[274] = 3
    Picture.fromarray(halves(60, 200, np.uint8)).save(tmp_path / name, exif=exif)
    tifffile.imwrite(tmp_path / "plain.tif", RGB)
    assert read(image_of(tmp_path / name))[0][0, 0, 0, 0] == 60
    assert f"{name} has the orientation tag 3, which is ignored" in warnings_in(caplog)
    image_of(tmp_path / "plain.tif", str(tmp_path / name))
    assert f"{name} has the orientation tag 3" in warnings_in(caplog)


def test_empty_tiles_are_counted(tmp_path, caplog):
    tiles = (None if at == 1 else tile for at, tile in enumerate(writers.tiles_of(RGB, 32)))
    assert np.array_equal(masked(svs(tmp_path / "a.svs", tiles, compression="jpeg")), RIGHT & ~RIGHT.T)
    assert "a.svs has 1 empty tile, whose pixels are masked" in warnings_in(caplog)


@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.jpg"])
def test_an_icc_profile_is_mentioned(tmp_path, capsys, name):
    Picture.fromarray(RGB).save(tmp_path / name)
    stored = read(image_of(tmp_path / name))[0]
    assert info_of(tmp_path / name, capsys)["icc_profile"] is None
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Picture.fromarray(RGB).save(tmp_path / name, icc_profile=profile)
    assert "ICC profile, which is not applied" in info_of(tmp_path / name, capsys)["icc_profile"]
    assert np.array_equal(read(image_of(tmp_path / name))[0], stored)
