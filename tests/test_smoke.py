"""One job through every stage and most libraries. `.ci/smoke` runs this file alone, against an installed package."""

import hashlib
import importlib.util
import json
import re
import subprocess
import sys
from urllib.parse import quote, urljoin
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
import tifffile

import pipeline
from pipeline.base.extras import EXTRAS, missing_modules


def seamfree(folder, *arguments):
    done = subprocess.run([sys.executable, "-m", "pipeline", *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def check_viewer(folder):
    """Fetch the viewer's page, each file that it names or imports, and a tile."""
    line, opener = [sys.executable, "-m", "pipeline", "view", "out", "--no-browser"], build_opener(ProxyHandler({}))
    with subprocess.Popen([*line, "--port", "0"], cwd=folder, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().strip()
            files = [address]
            for url in files:
                named = re.findall(r'(?:(?:src|href)="(?=/)|from "(?=\./))([^"]+)"', opener.open(url).read().decode())
                files += {urljoin(url, name) for name in named} - set(files)
            assert {"leaflet.js", "layout.css", "drawing.js"} <= {url.rpartition("/")[2] for url in files}
            tile = quote(json.dumps({"plane": 0, "zoom": 0, "row": 0, "column": 0, "layer": "classes"}))
            assert opener.open(urljoin(files[1], f"../results/0/overlay?with={tile}")).read().startswith(b"\x89PNG")
        finally:
            server.terminate()


def test_a_job_on_two_workers_gives_the_kept_labels_and_exports(tmp_path):
    numbers = np.random.PCG64(5).random_raw((2, 90, 100, 3)).astype(np.uint32)
    image = numbers[0][tuple(np.indices((90, 100)) // 9)] % 240 + numbers[1] % 16
    tifffile.imwrite(tmp_path / "a.tif", image.astype(np.uint8), tile=(32, 32), compression="zlib")
    tifffile.imwrite(tmp_path / "marks.tif", np.uint8(1) + (image[..., 0] > 128))
    config = {
        "input": {"path": "a.tif"},
        "meanshift": {"min_size": 20},
        "kmeans": {"over": "regions", "clusters": 3},
        "svm": {"over": "regions", "annotations": "marks.tif", "samples": 200},
        "output": {"path": "out"},
        "compute": {"device": "cpu", "chunk": 64, "workers": 2},
        "cluster": {"dashboard": "127.0.0.1:0"},
    }
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    seamfree(tmp_path, "run", "config.yaml")
    result = pipeline.Result(tmp_path / "out")
    assert hashlib.sha256(result.regions[:].tobytes()).hexdigest()[:12] == "3049bd6dcca2"
    assert result.table.count_rows() == result.summary["regions"]
    assert np.mean((result.classes[:] == 2) == (image[..., 0] > 128)) > 0.9
    seamfree(tmp_path, "export", "out", "--to", "regions.geojson")
    assert len(json.loads((tmp_path / "regions.geojson").read_bytes())["features"]) == result.summary["regions"]
    check_viewer(tmp_path)


@pytest.mark.parametrize("extra", ["opencl", "geo", "slides", "microscopy"])
def test_the_modules_of_an_installed_extra_import(extra):
    if missing_modules(extra):
        pytest.skip(f"the {extra} extra is not installed")
    for module in filter(importlib.util.find_spec, EXTRAS[extra].modules):
        assert importlib.import_module(module).__name__ == module
