"""Plates, tiles of a scene, DICOM, sections, and HDF5 and Zarr in their less common layouts."""

import json
import subprocess
import sys

import imagecodecs
import numpy as np
import pytest
import zarr

import pipeline
from pipeline.base.errors import UserError
from pipeline.config.base import expand, stem
from pipeline.sources.placement.units import real_unit
from pipeline.sources.raster import HOST
from pipeline.sources.readers import open_raster
from tests.sources import writers
from tests.sources.cases import GRID, RGB, run
from tests.support.runs import config_for
from tests.support.sources import image_of, read, write_omezarr

pytestmark = pytest.mark.usefixtures("on_threads")

GREY = RGB[..., 0]


def plane_of(path, **keys):
    return read(image_of(path, **keys), (1, 23, 31))[0][0].squeeze()


def plate(path, version):
    def describe(group, **metadata):
        opened = zarr.open_group(group, mode="a", zarr_format=3 if version == "0.5" else 2)
        opened.attrs.update({"ome": metadata} if version == "0.5" else metadata)

    describe(path, plate={"wells": [{"path": "A/1"}, {"path": "B/1"}]})
    for well, fields in (("A/1", "01"), ("B/1", "0")):
        describe(path / well[0])
        describe(path / well, well={"images": [{"path": field} for field in fields]})
        for field in fields:
            write_omezarr(path / well / field, [GREY[:16, :16]], "yx", version)
    return path


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_a_plate_is_a_batch_of_its_fields(tmp_path, server, version):
    path, fields = plate(tmp_path / "plate.zarr", version), ["A_1_0", "A_1_1", "B_1_0"]
    for named in (path, path / "*/*/*", f"{server.url}/plate.zarr"):
        assert list(map(stem, expand(str(named)))) == fields
    assert list(map(stem, expand(f"{path}/*/*/0"))) == fields[::2]
    if version == "0.5":
        batch = pipeline.run(config_for(path, tmp_path / "out"))
        assert sorted(batch.results) == fields and not batch.failures


def tile(path, pixels, left, top=0, step=10, **options):
    grid = (step, 0, 500_000 + 10 * left, 0, -step, 5_000_000 - 10 * top)
    return writers.gdal(path, pixels, **{"crs": "EPSG:32633", "transform": grid, **options})


def test_a_folder_of_overlapping_tiles_is_one_scene(tmp_path):
    (folder := tmp_path / "tiles").mkdir()
    scene = np.hstack([GREY, GREY[:, :32]])
    tile(folder / "west.tif", scene[:, :64], 0)
    tile(folder / "east.tif", scene[:, 32:], 32)
    result = run(folder)
    info = result.record.image
    assert info.transform == GRID and np.prod(info.shape) * real_unit(info).pixel == pytest.approx(61.44e4, rel=1e-3)
    assert np.array_equal(result.regions[:], pipeline.segment(scene, device="cpu"))


def test_a_tiles_nodata_hides_no_other_tile_and_what_no_tile_covers_is_masked(tmp_path):
    tile(tmp_path / "a.tif", np.uint8([[1, 1]]), 0, nodata=0)
    tile(tmp_path / "b.tif", np.uint8([[0, 2], [2, 2]]), 1, nodata=0)
    values, valid = read(image_of(tmp_path))
    assert values[0, ..., 0].tolist() == [[1, 1, 2], [0, 2, 2]] and valid.sum() == 5


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"left": 0}, "cover the same area"),
        ({"left": 64.5}, "shifted by part of a pixel"),
        ({"left": 64, "step": 20}, "pixels differ in size"),
        ({"left": 64, "crs": "EPSG:32634"}, "different CRSs"),
        ({"left": 64, "nodata": 0}, "the nodata 0.0 and None"),
    ],
)
def test_files_that_are_not_tiles_of_one_scene_are_refused(tmp_path, other, cause):
    tile(tmp_path / "a.tif", GREY, 0)
    tile(tmp_path / "b.tif", GREY, **other)
    with pytest.raises(UserError, match=cause):
        image_of(tmp_path)


@pytest.mark.parametrize("name", ["grayscale", "jpegls"])
def test_real_dicom_slides_that_openslide_refuses(data, name):
    pytest.importorskip("openslide")
    pydicom, path = pytest.importorskip("pydicom"), data / "wsi" / f"sm_image_{name}.dcm"
    file = pydicom.dcmread(path)
    streams = pydicom.encaps.generate_frames(file.PixelData, number_of_frames=25)
    frames = np.array([*map(imagecodecs.jpegls_decode, streams)]) if name == "jpegls" else file.pixel_array
    assert image_of(path).info.pixel_size == (0.499, 0.499)
    assert np.array_equal(plane_of(path), frames.reshape(5, 5, 10, 10, -1).swapaxes(1, 2).reshape(50, 50, -1).squeeze())


def test_dicom_slides_in_grey_and_in_jpeg_ls(tmp_path):
    deep = RGB[:50, :, :1] * np.uint16(257)
    grey = {"SamplesPerPixel": 1, "PhotometricInterpretation": "MONOCHROME2", "BitsAllocated": 16, "BitsStored": 16}
    assert np.array_equal(plane_of(writers.dicom(tmp_path / "a.dcm", deep, **grey)), deep[..., 0])
    jpeg_ls = ("1.2.840.10008.1.2.4.80", imagecodecs.jpegls_encode)
    assert np.array_equal(plane_of(writers.dicom(tmp_path / "b.dcm", RGB, "1.2.4", encode=jpeg_ls)), RGB)


def test_a_dicom_slides_optical_paths_are_channels_and_its_focal_planes_are_z(tmp_path):
    czyx = np.random.default_rng(0).integers(0, 255, (2, 3, 32, 64), np.uint8)
    paths = [pytest.importorskip("pydicom").Dataset() for _ in czyx]
    for number, name in enumerate(["DAPI", "CD8"]):
        paths[number].update({"OpticalPathIdentifier": str(number), "OpticalPathDescription": name})
    elements = {"SamplesPerPixel": 1, "PhotometricInterpretation": "MONOCHROME2", "OpticalPathSequence": paths}
    elements |= {"TotalPixelMatrixRows": 32, "TotalPixelMatrixFocalPlanes": 3}
    image = image_of(writers.dicom(tmp_path / "a.dcm", czyx.reshape(-1, 64, 1), **elements))
    assert image.info.channel_names == ("DAPI", "CD8")
    assert np.array_equal(read(image, (2, 23, 31))[0], np.moveaxis(czyx, 0, -1))


@pytest.mark.parametrize("inner", ["", "DICOM/S1"])
def test_a_dicom_folder_with_bare_names_and_a_dicomdir(tmp_path, inner):
    (tmp_path / inner).mkdir(parents=True, exist_ok=True)
    writers.dicom(tmp_path / inner / "IM0", RGB[::2, ::2], micrometres=1)
    writers.dicom(tmp_path / inner / "IM1", RGB)
    assert np.array_equal(plane_of(tmp_path / inner), RGB)
    pydicom = pytest.importorskip("pydicom")
    index = pydicom.Dataset()
    index.DirectoryRecordSequence = []
    index.file_meta = pydicom.dataset.FileMetaDataset()
    index.file_meta.MediaStorageSOPClassUID = pydicom.uid.MediaStorageDirectoryStorage
    index.file_meta.MediaStorageSOPInstanceUID = "1.2.9"
    index.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    index.save_as(tmp_path / "DICOMDIR", enforce_file_format=True)
    for path in (tmp_path, tmp_path / "DICOMDIR"):
        assert np.array_equal(plane_of(path), RGB) and image_of(path).raster.levels == 2


@pytest.mark.parametrize("axes", ["zx", "zy"])
def test_a_vertical_section_in_lif(tmp_path, axes):
    path = writers.lif(tmp_path / "a.lif", {"section": (axes, GREY[:20])})
    assert image_of(path).info.pixel_size == (2, 0.5) and np.array_equal(plane_of(path), GREY[:20])


def test_imaris_has_names_and_levels_with_no_padding(tmp_path):
    czyx = np.moveaxis(np.stack([RGB[:30, :40, :2]] * 3), -1, 0)
    path = writers.imaris(tmp_path / "a.ims", czyx, ["DAPI", "GFP"], (2, 0.5, 0.5))
    image = image_of(path, level=1, channels=["GFP"])
    assert image.info.pixel_size == (2, 1, 1) and np.array_equal(read(image)[0][..., 0], czyx[1, :, ::2, ::2])


def test_hdf5_with_a_user_block_or_an_external_link(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=1024) as file:
        file["group/pixels"] = GREY
    for name, target in (("b.h5", "/group/pixels"), ("c.h5", "/group")):
        with h5py.File(tmp_path / name, "w") as file:
            file["linked"] = h5py.ExternalLink("a.h5", target)
    for name in ("a.h5", "b.h5", "c.h5"):
        assert np.array_equal(plane_of(tmp_path / name), GREY)
        assert str(tmp_path / "a.h5") in image_of(tmp_path / name).raster.files
    (tmp_path / "a.h5").unlink()
    with pytest.raises(UserError, match=r"links to .*a\.h5, which does not exist"):
        image_of(tmp_path / "b.h5")


def test_hdf5_in_blosc_is_read_by_a_new_process(tmp_path):
    h5py, plugins = pytest.importorskip("h5py"), pytest.importorskip("hdf5plugin")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("pixels", data=GREY, **plugins.Blosc())
    script = "import sys; from pipeline.sources.readers import open_raster as o; "
    script += "print(o(sys.argv[1]).read((slice(0, 64),) * 2, None)[0].sum())"
    assert int(subprocess.check_output([sys.executable, "-c", script, tmp_path / "a.h5"])) == GREY.sum()


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_hdf5_may_be_open_during_a_run_and_be_written_after_it(tmp_path, mode):
    path = writers.hdf5(tmp_path / "a.h5", GREY, "yx")
    with pytest.importorskip("h5py").File(path, mode) as file:
        assert np.array_equal(run(path).regions[:], pipeline.segment(GREY, device="cpu"))
        assert np.array_equal(file["volumes/raw"], GREY)
    assert np.array_equal(plane_of(writers.hdf5(path, GREY.T, "yx")), GREY.T)


def test_ome_zarr_with_other_names_of_axes_and_in_inches(tmp_path):
    group = zarr.open_group(write_omezarr(tmp_path / "a", [GREY[:20]], "vu", "0.4", scale=[0.002, 0.001]))
    group.attrs["multiscales"] = json.loads(json.dumps(group.attrs["multiscales"]).replace("micrometer", "inch"))
    assert image_of(tmp_path / "a").info.pixel_size == pytest.approx((50.8, 25.4))
    assert np.array_equal(plane_of(tmp_path / "a"), GREY[:20])


@pytest.mark.parametrize("dtype", ["u1", "i2", "u8", "f4"])
def test_zstandard_shards_give_the_windows_of_zarr_python_and_their_damage_is_named(tmp_path, dtype):
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 99, (3, 70, 90)).astype(dtype)
    pixels[:, :32, :64] = pixels[1, 48:64, 16:32] = 7  # a shard and a tile that are not stored
    write_omezarr(tmp_path / "a", [pixels], "zyx", chunks=(1, 16, 16), shards=(2, 32, 64), fill_value=7)
    raster = open_raster(str(tmp_path / "a"))
    for _ in range(20):
        window = tuple(slice(*np.sort(rng.choice(length + 1, 2, replace=False))) for length in pixels.shape)
        assert np.array_equal(raster.read(window, HOST)[0], pixels[window])
    shard = tmp_path / "a/0/c/0/1/0"
    stored = shard.read_bytes()
    for damaged in (stored[:-1], stored[:9], stored[:-12] + b"\1" + stored[-11:], bytes(4) + stored[4:]):
        shard.write_bytes(damaged)
        with pytest.raises(UserError, match="cannot be read"):
            raster.read(tuple(map(slice, (0, 0, 0), pixels.shape)), HOST)


def test_shards_on_a_server_that_ignores_ranges_are_refused_by_that_cause(tmp_path, server):
    write_omezarr(tmp_path / "a.zarr", [GREY], "yx", chunks=(16, 16), shards=(64, 64))
    server.ranges = False
    with pytest.raises(UserError, match="ignores range requests"):
        plane_of(f"{server.url}/a.zarr")
