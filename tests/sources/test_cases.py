"""Files that have tripped other programs: each gives the right value, or a message where it cannot."""

import json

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
from tests.sources import writers
from tests.sources.cases import NOISE, RGB, RIGHT, TOP, geotiff, halves, info_of, masked, run, svs, warnings_in
from tests.support.learning_runs import learning_config
from tests.support.runs import table_of
from tests.support.sources import image_of, read, write_omezarr
from tests.support.stripes import shape, write_shapes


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


@pytest.mark.parametrize("axes", ["cyx", "yxc"])
def test_a_fourth_band_that_is_tagged_as_alpha_is_not_dropped(tmp_path, axes):
    planes = np.stack([halves(100 * c, 900 + 100 * c, np.uint16) for c in (1, 2, 3, 0)])
    path, config = tmp_path / "a.tif", "separate" if axes == "cyx" else "contig"
    tifffile.imwrite(path, np.moveaxis(planes, 0, axes.index("c")), photometric="rgb", planarconfig=config)
    with pytest.raises(pipeline.UserError, match=rf"look like data.*input\.axes to {axes}.*channels to \[0, 1, 2\]"):
        run(path)
    assert table_of(run(path, input={"channels": [0, 1, 2]}))["size"].sum() == 2048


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


def test_a_model_refuses_values_outside_its_range(tmp_path, learn, caplog):
    for name, shift in (("a", 0), ("near", 30), ("far", 20_000)):
        tifffile.imwrite(tmp_path / f"{name}.tif", (halves(1000, 2000, int) + NOISE + shift).astype(np.uint16))
    classify = learn(tmp_path / "a.tif")
    assert np.array_equal(classify(tmp_path / "near.tif"), 1 + RIGHT) and "range" not in warnings_in(caplog)
    with pytest.raises(pipeline.UserError, match="has 20980 to 22020, and in training had 980 to 2020"):
        classify(tmp_path / "far.tif")
    arrays = dict(np.load(tmp_path / "model/model.npz"))  # as the first release wrote it
    training = {key: value for key, value in json.loads(arrays["training"].item()).items() if key != "trained_on"}
    np.savez(tmp_path / "model/model.npz", **arrays | {"training": json.dumps(training)})
    classify(tmp_path / "far.tif")
    assert "has 20980 to 22020, and in training had 980 to 2020" in warnings_in(caplog)


def test_a_model_follows_another_scale_or_offset(tmp_path, learn):
    for name, shift in (("a", 0), ("b", 1000)):
        items = f'<Item name="OFFSET" sample="0" role="offset">{-shift / 1e4}</Item>'
        xml = f'<GDALMetadata>{items}<Item name="SCALE" sample="0" role="scale">0.0001</Item></GDALMetadata>'
        geotiff(
            tmp_path / f"{name}.tif",
            (halves(500, 1300, int) + NOISE + shift).astype("u2"),
            tags=[(42112, "s", None, xml)],
        )
    assert np.array_equal(learn(tmp_path / "a.tif")(tmp_path / "b.tif"), 1 + RIGHT)


@pytest.mark.parametrize("name", ["a.tif", "a.jpg", "a.png"])
def test_orientation_is_ignored_with_a_warning_unless_only_the_mask_has_it(tmp_path, caplog, name):
    exif = Picture.Exif()
    exif[274] = 3
    Picture.fromarray(halves(60, 200, np.uint8)).save(tmp_path / name, exif=exif)
    tifffile.imwrite(tmp_path / "plain.tif", RGB)
    assert read(image_of(tmp_path / name))[0][0, 0, 0, 0] == 60
    assert f"{name} has the orientation tag 3, which is ignored" in warnings_in(caplog)
    if name != "a.jpg":  # a lossy mask is refused
        assert image_of(tmp_path / name, str(tmp_path / name)).has_mask
        with pytest.raises(UserError, match=f"{name} has the orientation tag 3, which the image lacks"):
            image_of(tmp_path / "plain.tif", str(tmp_path / name))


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
