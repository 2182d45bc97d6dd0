"""The whole command on the CPU: beside EDISON and OpenCV, and from one thread to eight."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tifffile

import pipeline
from benchmarks.common import Row, cpu_seconds, crop_of, run_command, write_mosaic

# pymeanshift needs NumPy 1, so it may live in another environment: EDISON_PYTHON names its interpreter.
_EDISON = """
import sys, time, numpy, pymeanshift
image = numpy.load(sys.argv[1])
started = time.process_time()
pymeanshift.segment(image, spatial_radius=7, range_radius=6.5, min_density=50, speedup_level=0)
print(time.process_time() - started)
"""


def _edison_seconds(image: np.ndarray, folder: Path) -> float | None:
    np.save(folder / "period.npy", image)
    line = [os.environ.get("EDISON_PYTHON", sys.executable), "-c", _EDISON, str(folder / "period.npy")]
    done = subprocess.run(line, capture_output=True, text=True)
    return None if "ModuleNotFoundError" in done.stderr else float(done.stdout)


def _opencv_seconds(image: np.ndarray) -> float | None:
    try:
        import cv2
    except ImportError:
        return None
    cv2.setNumThreads(1)
    return cpu_seconds(lambda: cv2.pyrMeanShiftFiltering(image, 7, 15, maxLevel=0))


def _warm(crop: np.ndarray, folder: Path) -> Path:
    """Fill numba's cache, on a mosaic that is also the peers' input."""
    small = write_mosaic(folder / "small.tif", crop, 1280)
    run_command(small, folder / "out", "compute.device=cpu", "compute.chunk=640")
    return small


def peer_rows(slide: Path) -> Iterator[Row]:
    """The peers' time is linear in the pixels, so they get a corner of the mosaic that holds the crop twice."""
    crop = crop_of(slide)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        corner = tifffile.imread(_warm(crop, folder))[:1024]
        image = write_mosaic(folder / "mosaic.tif", crop, 8192)
        rate = 8192**2 / run_command(image, folder / "out", "compute.device=cpu", "compute.threads=1").cpu / 1e6
        yield Row("whole command, one CPU thread, 8192²", f"{rate:.2f} Mpx per CPU second")
        for peer, seconds, least in (
            ("EDISON", _edison_seconds(corner, folder), 33),
            ("OpenCV", _opencv_seconds(corner), 1),
        ):
            if seconds is None:
                yield Row(f"that against {peer}", "not run: the peer is not installed", f"{least} times")
            else:
                theirs = corner[..., 0].size / seconds / 1e6
                result = f"{rate / theirs:.1f} times its {theirs:.3f} Mpx per CPU second"
                yield Row(f"that against {peer}", result, f"{least} times", rate > least * theirs)


def scaling_rows(slide: Path) -> Iterator[Row]:
    crop = crop_of(slide)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _warm(crop, folder)
        image = write_mosaic(folder / "mosaic.tif", crop, 16384)
        runs = [run_command(image, folder / str(n), "compute.device=cpu", f"compute.threads={n}") for n in (1, 8)]
        if not pipeline.Result(folder / "1").table.to_table().equals(pipeline.Result(folder / "8").table.to_table()):
            raise AssertionError("one thread and eight give different tables")
        one, eight = (run.summary["seconds"]["total"] - run.summary["seconds"]["start"] for run in runs)
        result = f"{one / eight / 8:.1%} efficiency ({one:.1f} s, {eight:.1f} s)"
        yield Row("CPU, 1 to 8 threads, 16,384²", result, "85%", one / eight / 8 >= 0.85)
        for threads, run in zip(("one thread", "eight"), runs, strict=True):
            yield Row(f"its seconds on {threads}", run.breakdown)
