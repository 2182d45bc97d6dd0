"""Run the pipeline as users do: from Python, and as a command."""

import os
import subprocess
import sys
from pathlib import Path

import tifffile
import zarr

import pipeline

ROOT = Path(__file__).parents[2]


def config_for(path, output, /, **sections):
    """A mean-shift config for the CPU with no dashboard. The keys of each given section are added to its own."""
    config = {
        "input": {"path": str(path)},
        "meanshift": {},
        "output": {"path": str(output)},
        "compute": {"device": "cpu"},
        "cluster": {"dashboard": None},
    }
    for name, keys in sections.items():
        config[name] = config.get(name, {}) | keys if isinstance(keys, dict) else keys
    return config


def save(path, image):
    """Write a channel-last 2-D or 3-D image as a tiled TIFF. Three channels of uint8 in 2-D are RGB."""
    if image.shape[2:] == (3,) and image.dtype == "uint8":
        tifffile.imwrite(path, image, photometric="rgb", tile=(32, 32), compression="zlib")
    else:
        axes = "C" + "ZYX"[1 - image.ndim :]
        planes = image.transpose(-1, *range(image.ndim - 1))
        tifffile.imwrite(path, planes, photometric="minisblack", tile=(32, 32), metadata={"axes": axes})
    return path


def run_on(image, folder, **sections):
    """Run a channel-last image, with its file and its result in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    return pipeline.run(config_for(save(folder / "image.tif", image), folder / "out", **sections))


def table_of(result, layer="regions"):
    table = (result.table if layer == "regions" else result.tables[layer]).to_table()
    return {name: table[name].to_numpy() for name in table.column_names}


def environment(**variables):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": paths, **variables}


def command(*arguments, cwd=None, **variables):
    line = [sys.executable, "-m", "pipeline", *map(str, arguments)]
    return subprocess.run(line, cwd=cwd, env=environment(**variables), capture_output=True, text=True, timeout=600)


def contents(folder):
    """A result's files, but the two with timings. Shards count by their pixels, since a GPU compresses them its way."""
    found = {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder)
        if path.is_file() and name.name not in ("run.json", "report.html"):
            found[name] = None if "c" in name.parts else path.read_bytes()
        elif len(name.parts) == 2 and name.parts[0].endswith(".zarr"):
            found[name] = zarr.open_array(path, mode="r")[:].tobytes()
    return found


def rewrite(path, image):
    """Other pixels in the same file, with its size and time."""
    state = path.stat()
    tifffile.imwrite(path, image)
    os.utime(path, ns=(state.st_atime_ns, state.st_mtime_ns))
    assert path.stat().st_size == state.st_size
