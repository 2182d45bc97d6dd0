"""Files as other people's programs saved them."""

import json

import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image as Picture

from pipeline.base.geometry import Box
from pipeline.cli import main
from tests.support.sources import image_of, read

# axes, shape, channels, dtype, rgb, and the pixel size in micrometres
FILES = {
    "wsi/CMU-1-Small-Region.svs": ("yx", [2967, 2220], 3, "uint8", True, [0.499] * 2),
    "wsi/OS-2-vsi.ome.tif": ("yx", [1445, 1445], 3, "uint8", True, [0.34605] * 2),
    "wsi/test3-DAPI-2-(387).ndpi": ("yx", [4864, 3968], 3, "uint8", True, [0.22818] * 2),
    "nuclei/histology_00ae65c1c6.png": ("yx", [256, 320], 3, "uint8", True, None),
    "nuclei/histology_00ae65c1c6_labels.png": ("yx", [256, 320], 1, "uint16", False, None),
    "microscopy/imagej_ovule_zyx.tif": ("zyx", [32, 128, 128], 1, "uint8", False, [0.235, 0.15, 0.15]),
    "microscopy/imagej_zcyx.tif": ("zyx", [25, 50, 50], 2, "uint8", False, [0.054455, 0.43564, 0.43564]),
    "microscopy/imagej_hyperstack_tzcyx.tif": ("zyx", [3, 169, 169], 2, "uint16", False, [0.125, 0.12424, 0.12424]),
    "omezarr/mitotic_plate.ome.zarr": ("zyx", [6, 263, 263], 1, "uint8", False, [3, 0.085196, 0.085196]),
    "geotiff/RGB.byte.tif": ("yx", [718, 791], 3, "uint8", True, [300.042e6, 300.038e6]),
    "geotiff/cogeo.tif": ("yx", [1024, 1024], 3, "uint8", True, [597_164] * 2),
    "geotiff/all-nodata.tif": ("yx", [2475, 71], 4, "uint16", False, [3e6] * 2),
    "geotiff/float_raster_with_nodata.tif": ("yx", [12, 13], 1, "float32", False, [500e6] * 2),
    "geotiff/rotated.tif": ("yx", [15, 10], 1, "uint8", False, None),
    "geotiff/RGBA.uint16.tif": ("yx", [411, 634], 3, "uint16", False, [1.37934e6, 1.37998e6]),
    "awkward/shapes_uncompressed.tif": ("yx", [72, 128], 3, "uint8", True, None),
    "awkward/shapes_lzw.tif": ("yx", [72, 128], 3, "uint8", True, None),
    "awkward/shapes_lzw_tiled_planar.tif": ("yx", [72, 128], 3, "uint8", True, None),
    "awkward/shapes_lzw_palette.tif": ("yx", [72, 128], 3, "uint8", True, None),
    "awkward/shapes_lzw_12bps.tif": ("yx", [72, 128], 3, "uint16", True, None),
    "awkward/shapes_lzw_predictor3.tif": ("yx", [72, 128], 3, "float32", True, None),
    "awkward/shapes_hyper.tif": ("yx", [72, 128], 7, "float32", False, None),
    "awkward/miniswhite_8bit.tif": ("yx", [265, 329], 1, "uint8", False, None),
}


def info_of(path, capsys):
    capsys.readouterr()
    assert main(["info", str(path), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("name", FILES)
def test_info(data, name, capsys):
    info = info_of(data / name, capsys)
    *facts, size = FILES[name]
    assert [info[key] for key in ("axes", "shape", "channels", "dtype", "rgb")] == facts
    assert info["pixel_size"] == (size and pytest.approx(size, rel=1e-4))


@pytest.mark.parametrize("name", [name for name in FILES if "ndpi" not in name])
def test_a_converted_file_reads_as_its_source(data, name, tmp_path):
    assert main(["convert", str(data / name), str(tmp_path / "a.ome.zarr")]) == 0
    source, converted = image_of(data / name), image_of(tmp_path / "a.ome.zarr")
    assert converted.info == source.info
    for ours, theirs in zip(read(converted), read(source), strict=True):
        assert np.array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("name", "scale", "tolerance"),
    [
        ("lzw", 1, 0),
        ("lzw_tiled_planar", 1, 0),
        ("lzw_12bps", 255 / 4095, 1),
        ("lzw_predictor3", 255, 0.01),
        ("hyper", 255, 0.01),
    ],
)
def test_one_picture_in_many_forms(data, name, scale, tolerance):
    expected = np.asarray(Picture.open(data / "awkward/shapes_uncompressed.tif"))
    values, valid = read(image_of(data / f"awkward/shapes_{name}.tif"), (1, 31, 50))
    assert valid.all()
    assert np.abs(values[0, ..., :3] * float(scale) - expected).max() <= tolerance


@pytest.mark.parametrize("name", ["awkward/shapes_lzw_palette.tif", "nuclei/histology_00ae65c1c6.png"])
def test_colours_are_pillows(data, name):
    assert np.array_equal(read(image_of(data / name), (1, 50, 70))[0][0], Picture.open(data / name).convert("RGB"))


@pytest.mark.parametrize(
    ("name", "level"),
    [("wsi/CMU-1-Small-Region.svs", 0), ("wsi/OS-2-vsi.ome.tif", 0)]
    + [("wsi/test3-DAPI-2-(387).ndpi", n) for n in (0, 2)],
)
def test_a_window_of_a_slide(data, name, level):
    box = Box((0, 501, 333), (1, 1100, 900))
    expected = tifffile.imread(data / name, level=level)[box.slices[1:]]
    assert np.array_equal(image_of(data / name, level=level).read(box).values[0], expected)


def test_a_slide_tagged_rgb_with_ycbcr_tiles_has_pale_grey_glass(data):
    values, _ = read(image_of(data / "wsi/OS-2-vsi.ome.tif"))
    bright = np.percentile(values, 90, axis=(0, 1, 2))
    assert bright.min() > 200 and np.ptp(bright) < 15


def test_stacks(data):
    path = data / "microscopy/imagej_hyperstack_tzcyx.tif"
    values, _ = read(image_of(path, time=1, channels=[1, 0]), (2, 60, 70))
    assert np.array_equal(values, np.moveaxis(tifffile.imread(path)[1, :, ::-1], 1, -1))
    path = data / "omezarr/mitotic_plate.ome.zarr"
    image = image_of(path, level=1)
    assert np.array_equal(read(image)[0][..., 0], zarr.open(path / "0" / "1", mode="r")[0, 0])
    assert image.info.downsample == (1, 2, 2)


@pytest.mark.parametrize(
    ("name", "level"), [*((name, 0) for name in FILES if name.startswith("geotiff")), ("geotiff/cogeo.tif", 2)]
)
def test_scenes_are_read_as_gdal_reads_them(data, name, level):
    rasterio = pytest.importorskip("rasterio")
    image = image_of(data / name, level=level, roi={"y": (3, 12), "x": (2, 9)})
    with rasterio.open(data / name, **({"overview_level": level - 1} if level else {})) as file:
        assert (image.info.crs and rasterio.CRS.from_user_input(image.info.crs)) == file.crs
        grid = np.reshape(file.transform, (3, 3)) @ [[1, 0, 2], [0, 1, 3], [0, 0, 1]]
        assert image.info.transform == pytest.approx(grid[:2].ravel(), rel=1e-12)
        values, valid = read(image_of(data / name, level=level))
        assert np.array_equal(valid[0], file.dataset_mask() > 0)
        expected = np.moveaxis(file.read(), 0, -1)[valid[0]][:, : image.info.channels]
    difference = np.abs(values[valid].astype(float) - expected)
    assert difference.mean() < 1 if "cogeo" in name else not difference.any()  # JPEG decoders differ
