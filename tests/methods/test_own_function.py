"""`instances.function`: its tiles and seams, and how it is loaded, fails and resumes."""

import ast
import itertools
import json
import os
import pickle
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tifffile
from scipy import ndimage

import pipeline
from pipeline.cli import main
from pipeline.cluster import resources
from pipeline.cluster.gpus import Gpu
from pipeline.cluster.start import start_cluster
from pipeline.config import load_config
from pipeline.config.compute import ClusterConfig, ComputeConfig
from pipeline.runs.one import cluster_for
from pipeline.sources.paths import locate
from tests.conftest import open_backend
from tests.support.images import in_raster_order
from tests.support.learning_runs import learning_config
from tests.support.runs import ROOT, command, contents, save, table_of

# It notes its import and its calls in a file beside it, and fails on a tile with a 255 while there is a file `fail`.
MODEL = """
import os, pathlib, threading, time
from scipy import ndimage

HERE = pathlib.Path(__file__).parent
busy = threading.Lock()

def note(event):
    with open(HERE / "log", "a") as log:
        print(event, os.getpid(), file=log)

def segment(pixels, above=128):
    assert busy.acquire(blocking=False), "two calls at once"
    time.sleep(0.002)
    busy.release()
    if pixels.max() == 255 and (HERE / "fail").exists():
        raise TimeoutError("out of memory")
    note("call")
    return ndimage.label(pixels > above)[0]

note("import")
"""
TILES = {"tile": 24, "overlap": 4}


def blobs(shape, seed=0):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1.2)
    return (120 + 40 * noise / noise.std()).clip(1, 250).astype(np.uint8)


def config(folder, function, image=None, out="out", instances=TILES, **sections):
    if image is not None:
        save(folder / "image.tif", image[..., None])
    return learning_config(
        folder / "image.tif", folder / out, instances={"function": function, **instances}, **sections
    )


def events(folder):
    """Count what the model noted since this was last asked."""
    lines = (folder / "log").read_text().splitlines()
    (folder / "log").write_text("")
    return Counter(line.split()[0] for line in lines)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "model.py").write_text(MODEL)
    return f"{tmp_path}/model.py:segment"


def components(pixels, rank):
    return ndimage.label(pixels > 128, ndimage.generate_binary_structure(pixels.ndim, rank))[0]


@pytest.mark.parametrize("seed", range(4))
def test_connected_components_equal_those_of_the_whole_image(tmp_path, on_threads, seed):
    rng = np.random.default_rng(seed)
    ndim, rank = 2 + seed % 2, 1 + seed % 3
    image = blobs(rng.integers(*((50, 80) if ndim == 2 else (18, 28)), ndim), seed)
    image = image if ndim == 2 else (image * 0.8).astype(np.uint8)
    tile = rng.integers(*((16, 30) if ndim == 2 else (12, 18)), ndim)
    keys = {"tile": tile.tolist(), "overlap": rng.integers(1, 0.6 * tile).tolist(), "arguments": {"rank": rank}}
    compute = {"chunk": rng.integers(16, 40, ndim).tolist()}
    result = pipeline.run(config(tmp_path, components, image, instances=keys, compute=compute))
    assert np.array_equal(result.instances[:], in_raster_order(components(image, rank)))
    assert result.summary["instances"] > 3 and "source_label" not in table_of(result, "instances")


def erratic(pixels):
    """Label touching blobs, and spoil those labels in a way that differs from tile to tile."""
    rng = np.random.default_rng(int(pixels.sum()))
    labels = ndimage.label(pixels > 128 + rng.integers(-12, 12))[0]
    labels = np.where(labels, labels, ndimage.grey_dilation(labels, 2))
    return labels * (rng.random(labels.max() + 1) > 0.2)[labels] * np.int64(10**12)


def stitched(image, function, tile, overlap):
    """The rule in docs/algorithm.md, on whole images."""
    starts = [sorted({*range(0, length - tile, tile - overlap), length - tile}) for length in image.shape]
    seams = [[0, *((a + tile + b) // 2 for a, b in itertools.pairwise(each)), None] for each in starts]
    labels, boxes, cores = {}, {}, {}
    for at in np.ndindex(*map(len, starts)):
        labels[at], boxes[at], cores[at] = np.zeros(image.shape, int), *np.zeros((2, *image.shape), bool)
        box = tuple(slice(each[i], each[i] + tile) for each, i in zip(starts, at, strict=True))
        labels[at][box], boxes[at][box] = function(image[box]), True
        cores[at][tuple(slice(each[i], each[i + 1]) for each, i in zip(seams, at, strict=True))] = True
    masks = {(at, value): labels[at] == value for at in labels for value in np.unique(labels[at])[1:]}
    groups = {key: frozenset([key]) for key in masks}
    for a, b in itertools.combinations(masks, 2):
        if np.abs(np.subtract(a[0], b[0])).sum() == 1 and (both := masks[a] & masks[b]).any():
            ours, theirs = (ndimage.label(masks[key] & boxes[a[0]] & boxes[b[0]])[0] for key in (a, b))
            for (i, j), shared in Counter(zip(ours[both], theirs[both], strict=True)).items():
                if shared / ((ours == i) | (theirs == j)).sum() > 0.5:
                    groups |= dict.fromkeys(groups[a] | groups[b], groups[a] | groups[b])
    out, alone = np.zeros(image.shape, int), []
    for number, group in enumerate(dict.fromkeys(groups.values()), 1):
        in_cores = np.any([masks[key] & cores[key[0]] for key in group], axis=0)
        if in_cores.sum() >= max(masks[key].sum() for key in group) / 2:
            out[in_cores] = number
            alone += [(number, masks[key]) for key in group if len(group) == 1]
    for number, mask in alone:
        out[mask & (out == 0)] = number
    return in_raster_order(out)


def test_tiles_that_disagree_are_joined_by_the_rule_for_any_chunks(tmp_path, on_threads, device):
    image = blobs((61, 70))
    keys = {"tile": 26, "overlap": 8}
    first = pipeline.run(config(tmp_path, erratic, image, instances=keys, compute={"chunk": 17, "device": device}))
    assert np.array_equal(first.instances[:], stitched(image, erratic, **keys))
    assert contents(pipeline.run(config(tmp_path, erratic, None, "whole", keys)).path) == contents(first.path)


def test_it_gets_the_selected_channels_and_no_wholly_masked_tile(tmp_path, on_threads):
    def segment(pixels):
        assert pixels.shape == (24, 24, 2) and pixels.dtype == np.float32
        assert np.isfinite(pixels).all() and pixels[..., 0].max() == 3 and pixels[..., 1].max() == 1
        pixels[:] = 0
        return np.ones((24, 24), np.uint8)

    image = np.ones((44, 64, 3), np.float32) * np.float32([1, 2, 3])
    image[:, :30] = np.nan
    save(tmp_path / "image.tif", image)
    result = pipeline.run(config(tmp_path, segment, input={"channels": [2, 0]}))
    assert np.array_equal(result.instances[:], ~np.isnan(image[..., 0]))
    assert table_of(result, "instances")["mean_0"].tolist() == [3]


def test_an_error_shows_its_traceback_and_finished_tiles_are_kept(tmp_path, on_threads, model):
    image = blobs((64, 64))
    image[-1, -1] = 255
    (tmp_path / "fail").touch()
    with pytest.raises(pipeline.UserError, match="failed on the tile at y 40:64, x 40:64") as raised:
        pipeline.run(config(tmp_path, model, image))
    assert re.search(r'last\):\n  File "[^"]*model.py", line \d+, in segment\n +raise TimeoutError', str(raised.value))
    assert events(tmp_path) == {"import": 1, "call": 8}
    for keys, change, expected in (({"above": 128}, "", {"call": 8}), ({"above": 128}, "\n", {"import": 1, "call": 8})):
        if change:
            (tmp_path / "model.py").write_text(MODEL + change)
        with pytest.raises(pipeline.UserError, match="out of memory"):
            pipeline.run(changed := config(tmp_path, model, instances=TILES | {"arguments": keys}))
        assert events(tmp_path) == expected
    (tmp_path / "fail").unlink()
    assert np.array_equal(pipeline.run(changed).instances[:], components(image, 1))
    assert events(tmp_path) == {"call": 1}
    with pytest.raises(pipeline.UserError, match=r"whose instances\.arguments is"):
        pipeline.run(config(tmp_path, model, instances=TILES | {"arguments": {"above": 128, "other": None}}))


def test_a_module_counts_as_an_input_and_is_imported_again(tmp_path, on_threads, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "nets").mkdir()
    (tmp_path / "nets" / "small.py").write_text("def one(pixels):\n    return 0 * pixels\n")
    assert pipeline.run(config(tmp_path, "nets.small:one", blobs((20, 20)))).summary["instances"] == 0
    (tmp_path / "nets" / "small.py").write_text("def one(pixels):\n    return 0 * pixels + 1\n")
    with pytest.raises(pipeline.UserError, match=r"small\.py has changed"):
        pipeline.run(config(tmp_path, "nets.small:one"))
    assert pipeline.run(config(tmp_path, "nets.small:one"), overwrite=True).summary["instances"] == 1


def test_a_callable_is_known_by_its_content(tmp_path, on_threads):
    loaded = load_config(config(tmp_path, partial(components, rank=1), blobs((20, 20))))
    sent = pickle.dumps(loaded)  # as a batch sends the config of a small input to a worker
    del loaded
    result = pipeline.run(pickle.loads(sent))
    assert pipeline.run(config(tmp_path, partial(components, rank=1))).summary == result.summary
    with pytest.raises(pipeline.UserError, match=r"whose instances\.function is '<callable components"):
        pipeline.run(config(tmp_path, partial(components, rank=2)))
    with pytest.raises(pipeline.UserError, match="give that callable again"):
        pipeline.run(config(tmp_path, "<callable components 0123456789abcdef>", out="other"))


@pytest.mark.parametrize(
    ("function", "keys", "message"),
    [
        (lambda pixels: pixels / 2, {}, "values of the type float64 in place of integers, for the tile at y 0:20"),
        (lambda pixels: pixels[1:], {}, r"the shape \(19, 30\) in place of \(20, 30\)"),
        (lambda pixels: (pixels, 3), {}, "a tuple in place of an array"),
        (lambda pixels: -np.ones(pixels.shape, int), {}, "the negative label -1"),
        (lambda pixels: sys.exit(3), {}, "SystemExit: 3"),
        (partial(print, threading.Lock()), {}, "cannot be sent to workers"),
        ("model.py", {}, "should be FILE.py:NAME"),
        ("absent.py:segment", {}, "absent.py does not exist"),
        ("absent.net:segment", {}, "No module named 'absent'"),
        ("json:absent", {}, "has no attribute 'absent'"),
        ("json:loads", {"tile": 10}, "overlap is 64 along y, but should be less than instances.tile"),
        ("json:loads", {"tile": [1, 2, 3]}, "instances.tile has 3 values"),
        ("json:loads", {"arguments": {"net": object()}}, "instances.arguments: .* of the type object"),
    ],
)
def test_what_is_wrong_is_named(tmp_path, on_threads, function, keys, message):
    with pytest.raises(pipeline.UserError, match=message):
        pipeline.run(config(tmp_path, function, blobs((20, 30)), instances=keys))


def test_each_worker_loads_it_once_and_only_a_run_does(tmp_path, model):
    from pipeline.viewer.training import settings_for

    image = blobs((104, 104))
    keys = config(tmp_path, "model.py:segment", image, compute={"workers": 2, "threads": 2, "chunk": 40})
    (tmp_path / "job.yaml").write_text(json.dumps(keys))
    assert main(["run", str(tmp_path / "job.yaml")]) == 0
    lines = [line.split() for line in (tmp_path / "log").read_text().splitlines()]
    importers = [pid for event, pid in lines if event == "import"]
    assert sorted(importers) == sorted({pid for _, pid in lines} - {str(os.getpid())})
    assert events(tmp_path)["call"] == 25
    result = pipeline.Result(tmp_path / "out")
    assert np.array_equal(result.instances[:], components(image, 1))

    assert main(["run", str(tmp_path / "job.yaml")]) == main(["verify", str(result.path)]) == 0
    assert main(["export", str(result.path), "--layer", "instances", "--to", str(tmp_path / "a.csv")]) == 0
    retrained = settings_for(result, tmp_path / "drawn.geojson", "pixels")
    assert retrained["instances"] == {"labels": str(result.path / "instances.ome.zarr")}
    assert not events(tmp_path) and not (tmp_path / "__pycache__").exists()
    assert "model.py:segment" in (page := (result.path / "report.html").read_text()) and str(tmp_path) not in page


def test_one_worker_on_each_gpu_calls_unless_the_workers_are_given(monkeypatch):
    gpus = [Gpu({"CUDA_VISIBLE_DEVICES": name}, 2**36, default=False) for name in "01"]
    monkeypatch.setattr(resources, "find_gpus", lambda _: gpus)
    monkeypatch.setattr(resources, "allowed_cores", lambda: 16)
    assert [slot.calls for slot in resources.plan_workers(ComputeConfig(), True)] == [True, True, False, False]
    assert all(slot.calls for slot in resources.plan_workers(ComputeConfig(workers=4), True))


def test_several_calls_at_once_have_all_threads_of_one_worker(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.runs.one.start_cluster", lambda _, __, pixels, *___: pixels)
    assert cluster_for(load_config(config(tmp_path, "json:loads"), [("compute.calls", 8)]), 2**40) == 0


def test_only_a_caller_gets_the_tiles(tmp_path, monkeypatch):
    slots = [resources.WorkerSlot(1, 2**32, on_machine=2, calls=calls) for calls in (False, True)]
    monkeypatch.setattr("pipeline.cluster.start.plan_workers", lambda *_, **__: slots)
    with start_cluster(ComputeConfig(device="cpu"), ClusterConfig(dashboard=None), 1) as executor:
        executor.hardware("cpu")
        for stage, processes in (("function", 1), ("seams", 2)):
            found = executor.map(stage, lambda *_: time.sleep(0.02) or os.getpid(), None, range(16))
            assert len({process for _, process in found}) == processes


TORCH_MODEL = """
import os, sys
import torch
from scipy import ndimage

torch.set_grad_enabled(False)
net = torch.nn.Sequential(torch.nn.Conv2d(1, 1, 1), torch.nn.ReLU())
net[0].weight.fill_(1)
net[0].bias.fill_(-128)

def segment(pixels, device):
    above = net.to(device)(torch.from_numpy(pixels).to(device).float()[None, None])[0, 0]
    assert above.device.type == device and ("cupy" in sys.modules) == (device == "cuda")
    return ndimage.label(above.cpu().numpy() > 0.5)[0]
"""


def check_pytorch_beside_kernels(folder, device):
    """Run a network on the device while mean shift and k-means use it, in this process's worker and in forked ones."""
    image = blobs((200, 220))
    (folder / "net.py").write_text(TORCH_MODEL)
    sections = {"meanshift": {"spatial_radius": 3, "min_size": 5}, "kmeans": {"clusters": 3}}
    instances = {"tile": 64, "overlap": 16, "arguments": {"device": device}}
    reference = config(folder, "net.py:segment", image, "reference", **sections)
    reference = pipeline.run(reference | {"instances": {"of": {"channel": 0, "above": 128}}})
    for workers in (1, 2):
        compute = {"device": device, "workers": workers, "chunk": 64}
        keys = config(folder, "net.py:segment", None, f"out-{workers}", instances, compute=compute, **sections)
        (folder / "job.yaml").write_text(json.dumps(keys))
        done = command("run", folder / "job.yaml", cwd=ROOT)
        assert done.returncode == 0, done.stderr
        result = pipeline.Result(folder / f"out-{workers}")
        assert result.summary["device"] == device and result.summary["instances"] > 50
        for layer in ("instances", "regions", "clusters"):
            assert np.array_equal(getattr(result, layer)[:], getattr(reference, layer)[:]), layer


def test_a_pytorch_model_works_beside_the_cuda_kernels(tmp_path):
    open_backend("cuda")
    # It is not imported here, where it would choose the CUDA libraries of other tests.
    if subprocess.run(
        [sys.executable, "-c", "import torch; assert torch.version.cuda"], capture_output=True
    ).returncode:
        pytest.skip("PyTorch for CUDA is not installed")
    check_pytorch_beside_kernels(tmp_path, "cuda")


def test_the_examples_in_the_manual_run(tmp_path, on_threads, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    page = (ROOT / "docs" / "own-model.md").read_text()
    for language, text in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if name := re.match(r"# (\S+)\n", text):
            (tmp_path / name[1]).write_text(text)
        elif language == "python":
            exec(text, {})
        else:
            assert all(main(line.split()[1:]) == 0 for line in text.splitlines())
    whole = sys.modules.pop("model").segment(tifffile.imread(locate("sample:stack")), 1000)
    for name in ("nuclei", "python", "again"):
        assert np.array_equal(pipeline.Result(f"out/{name}").instances[:], whole)
    assert str(whole.max()) in capsys.readouterr().out.split()
    assert len((tmp_path / "nuclei.csv").read_text().splitlines()) == 1 + whole.max() > 40


@pytest.mark.parametrize("name", ["cellpose", "stardist", "instanseg", "onnx"])
def test_a_recipe_gives_its_function_the_arguments_that_it_needs(name):
    keys = load_config(ROOT / "configs" / f"{name}.yaml").instances
    file, _, function = keys.function.rpartition(":")
    [found] = [node.args for node in ast.parse(Path(file).read_text()).body if getattr(node, "name", "") == function]
    required = {each.arg for each in found.args[1 : len(found.args) - len(found.defaults)]}
    assert required <= set(keys.arguments) and (found.kwarg or required == set(keys.arguments))
