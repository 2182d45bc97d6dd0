"""JPEG tiles that a GPU decodes have the host's values, and what it does not take is left to the host."""

import io
import itertools
from types import SimpleNamespace

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

import pipeline
from pipeline.base.errors import UserError
from pipeline.sources.raster import HOST
from pipeline.sources.readers.tiff import open_raster
from pipeline.sources.readers.tiff_windows import TiffReader
from tests.conftest import open_backend
from tests.support.runs import config_for, contents


@pytest.fixture(params=["opencl", "cuda"])
def gpu(request):
    return open_backend(request.param)


def picture(rng, shape):
    """Noise of every strength on smooth colours, with flat, black and white parts."""
    *planes, height, width, channels = shape
    coarse = rng.integers(-60, 316, (*planes, height // 24 + 1, width // 24 + 1, channels + 1))
    blocks = coarse.repeat(24, -3).repeat(24, -2)[..., :height, :width, :]
    noisy = blocks[..., 1:] + rng.normal(size=shape) * np.maximum(blocks[..., :1] - 100, 0) ** 2 / 200
    return noisy.clip(0, 255).astype(np.uint8)


def write_tiles(path, tiles, shape, side, photometric="ycbcr"):
    tifffile.imwrite(
        path, iter(tiles), shape=shape, dtype="u1", tile=(side, side), photometric=photometric, compression="jpeg"
    )
    return path


def by_pillow(tile, **options):
    Image.fromarray(tile).save(file := io.BytesIO(), "jpeg", **options)
    return file.getvalue()


def compare(gpu, path, monkeypatch, selection=None):
    """Read a window both ways. Returns which of its tiles the GPU decoded."""
    raster, outcomes, on_host = open_raster(str(path), 0, 0), [], []
    selection = selection or tuple(slice(0, length) for length in raster.shape)
    expected, read_page = raster.read(selection, HOST), TiffReader._read_page

    def decode(tiles, out):
        outcomes.append(gpu.decode_tiles(tiles, out))
        return outcomes[-1]

    def read_on_host(reader, page, window, out):
        on_host.extend([out.size] * (out.dtype != bool))  # not a mask
        return read_page(reader, page, window, out)

    with monkeypatch.context() as patch:
        patch.setattr(TiffReader, "_read_page", read_on_host)
        found = raster.read(selection, SimpleNamespace(host_array=gpu.host_array, decode_tiles=decode))
    np.testing.assert_array_equal(found[0], expected[0])
    np.testing.assert_array_equal(found[1], expected[1])
    [decoded] = outcomes
    if decoded.any():  # the host read the others, and one to check: it did not have to overrule the GPU
        assert len(on_host) == 1 + np.count_nonzero(~decoded) and max(on_host) <= np.prod(raster.tile)
    return decoded.tolist()


@pytest.mark.parametrize("subsampling", [(1, 1), (2, 1), (2, 2)])
@pytest.mark.slow_on_opencl
def test_tiles_of_any_quality_have_the_hosts_values(gpu, tmp_path, monkeypatch, subsampling):
    rng = np.random.default_rng(subsampling)
    for quality, tile, optimize in [
        (100, (256, 256), False),
        (85, (48, 112), True),
        (30, (16, 16), False),
        (3, (64, 32), True),
    ]:
        arguments = {"level": quality, "optimize": optimize}
        layout = {"tile": tile, "subsampling": subsampling, "compression": "jpeg", "compressionargs": arguments}
        tifffile.imwrite(path := tmp_path / f"{quality}.tif", picture(rng, (300, 330, 3)), **layout)
        assert all(compare(gpu, path, monkeypatch))
        assert all(compare(gpu, path, monkeypatch, np.s_[101:290, 33:263, 0:3]))


@pytest.mark.parametrize("layout", [{}, {"planarconfig": "separate"}])
def test_grey_planes_have_the_hosts_values(gpu, tmp_path, monkeypatch, layout):
    stack = picture(np.random.default_rng(0), (2, 5, 70, 90, 1))[..., 0]
    tifffile.imwrite(tmp_path / "a.tif", stack, photometric="minisblack", tile=(32, 48), compression="jpeg", **layout)
    assert compare(gpu, tmp_path / "a.tif", monkeypatch, np.s_[0:2, 1:4, 33:70, 5:90]) == [True] * 24


def test_colours_that_are_stored_as_rgb_are_not_converted(gpu, tmp_path, monkeypatch):
    tiles = picture(np.random.default_rng(0), (4, 64, 64, 3))
    streams = [imagecodecs.jpeg8_encode(tile, 90, colorspace="rgb", outcolorspace="rgb") for tile in tiles]
    for photometric in ("rgb", "ycbcr"):
        path = write_tiles(tmp_path / f"{photometric}.tif", streams, (128, 128, 3), 64, photometric)
        assert all(compare(gpu, path, monkeypatch))


@pytest.mark.parametrize("name", ["wsi/CMU-1-Small-Region.svs", "wsi/OS-2-vsi.ome.tif", "geotiff/cogeo.tif"])
def test_real_files_have_the_hosts_values(gpu, data, monkeypatch, name):
    assert all(compare(gpu, data / name, monkeypatch))


def test_other_kinds_of_tile_are_left_to_the_host(gpu, tmp_path, monkeypatch):
    tile = picture(np.random.default_rng(0), (64, 64, 3))
    plain = by_pillow(tile)
    streams = {
        by_pillow(tile, progressive=True): False,
        plain: True,
        by_pillow(tile, subsampling="4:4:4"): False,
        by_pillow(tile, restart_marker_rows=1): b"\xff\xdd" not in by_pillow(tile, restart_marker_rows=1),
        by_pillow(tile, qtables=[[300] * 64] * 2): False,
        b"": False,
        by_pillow(tile, comment=b"\xff\xda\xff\xd9", optimize=True) + bytes(9): True,
        plain[:-2] + b"\x55" * 9 + plain[-2:]: False,
        by_pillow(tile[:, :40].copy()): False,
    }
    path = write_tiles(tmp_path / "a.tif", streams, (192, 168, 3), 64)
    assert compare(gpu, path, monkeypatch) == list(streams.values())


def test_a_file_that_a_gpu_does_not_take_is_offered_to_it_once(gpu, tmp_path):
    progressive, offers = by_pillow(picture(np.random.default_rng(0), (32, 32, 3)), progressive=True), []
    raster = open_raster(str(write_tiles(tmp_path / "a.tif", [b"", progressive, progressive], (32, 96, 3), 32)), 0, 0)

    def decode(tiles, out):
        offers.append(tiles.streams[0].data)
        return gpu.decode_tiles(tiles, out)

    for x in (0, 32, 64):
        raster.read(np.s_[0:32, x : x + 32, 0:3], SimpleNamespace(host_array=gpu.host_array, decode_tiles=decode))
    assert offers == [b"", progressive]


def test_damaged_tiles_give_the_hosts_values_or_its_error(gpu, tmp_path, monkeypatch):
    rng, readable, unreadable = np.random.default_rng(0), [], []
    streams = [by_pillow(picture(rng, (32, 32, 3)), quality=quality) for quality in (10, 60, 98)]
    for stream in itertools.islice(itertools.cycle(streams), 900):
        damaged = bytearray(stream)
        damaged[rng.integers(len(stream))] = rng.integers(256)
        try:
            is_whole = imagecodecs.jpeg_decode(damaged).shape == (32, 32, 3) and b"\xff\xd9" in damaged
        except RuntimeError:
            is_whole = False
            unreadable.append(bytes(damaged))
        readable += [bytes(damaged)] * is_whole
    path = write_tiles(tmp_path / "a.tif", [streams[0], *readable], (32, 32 + 32 * len(readable), 3), 32)
    assert 0.1 < np.mean(compare(gpu, path, monkeypatch)) < 0.9

    assert len(unreadable) > 20
    for stream in [*unreadable, streams[0][:-20]]:
        raster = open_raster(str(write_tiles(path, [streams[2], stream], (32, 64, 3), 32)), 0, 0)
        with pytest.raises(UserError, match="tile 1 cannot be decoded"):
            raster.read(np.s_[0:32, 0:64, 0:3], gpu)


def test_a_library_with_other_roundings_overrules_the_gpu(gpu, tmp_path, monkeypatch):
    tifffile.imwrite(
        tmp_path / "a.tif", picture(np.random.default_rng(0), (64, 64, 3)), tile=(32, 32), compression="jpeg"
    )
    expected, decode = tifffile.imread(tmp_path / "a.tif") ^ 1, imagecodecs.jpeg_decode
    monkeypatch.setattr(imagecodecs, "jpeg_decode", lambda *given, **named: decode(*given, **named) ^ 1)
    found, _ = open_raster(str(tmp_path / "a.tif"), 0, 0).read(np.s_[0:64, 0:64, 0:3], gpu)
    np.testing.assert_array_equal(found, expected)


def test_a_run_on_jpeg_tiles_is_the_cpus(gpu, tmp_path):
    tifffile.imwrite(
        tmp_path / "a.tif", picture(np.random.default_rng(0), (90, 150, 3)), tile=(32, 32), compression="jpeg"
    )
    sections = {"mask": {"channel": 0, "above": 20}, "kmeans": {"clusters": 3, "max_iter": 3}}
    for device in ("cpu", gpu.device.kind):
        compute = {"device": device, "chunk": 64}
        pipeline.run(config_for(tmp_path / "a.tif", tmp_path / device, compute=compute, **sections))
    assert contents(tmp_path / gpu.device.kind) == contents(tmp_path / "cpu")
