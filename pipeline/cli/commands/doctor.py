"""seamfree doctor"""

import argparse
import platform
import shutil
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec
from typing import Any

from pipeline import __version__

_LIBRARIES = ("numpy", "numba", "dask", "distributed", "zarr", "tifffile", "imagecodecs", "pyarrow", "scikit-learn")
_EXTRAS = {
    "opencl": ("pyopencl", "AMD and Intel GPUs"),
    "hpc": ("dask_jobqueue", "SLURM, PBS, SGE and LSF jobs"),
    "geo": ("rasterio", "GeoPackage and map coordinates"),
}


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("doctor", help="report devices, versions and what to install")
    parser.set_defaults(main=main)


def main(_: argparse.Namespace) -> None:
    print(*_report(), sep="\n")


def _report() -> Iterator[str]:
    from pipeline.backends import get_backend
    from pipeline.cluster.resources import allowed_cores, allowed_memory, cuda_gpus
    from pipeline.errors import UserError

    yield f"seamfree {__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    yield "libraries: " + ", ".join(f"{name} {metadata.version(name)}" for name in _LIBRARIES)
    yield f"cpu: {allowed_cores()} cores and {allowed_memory() / 2**30:.0f} GiB allowed"
    try:
        name = get_backend("cuda").device.name
        yield f"cuda: {name}; GPUs to use: {', '.join(cuda_gpus()) or '0'}"
    except UserError as error:
        yield f"cuda: {str(error).partition(', but ')[2]}"
    if find_spec("pyopencl"):
        from pipeline.backends.gpu.opencl import list_devices

        devices = [f"{device.name.strip()} ({device.platform.name})" for device in list_devices(gpu_only=False)]
        yield f"opencl: {', '.join(devices) or 'no device: install the OpenCL driver of your GPU'}"
    yield f"compute.device auto takes: {get_backend('auto').device.kind}"
    yield "schedulers: " + (", ".join(filter(shutil.which, ("sbatch", "qsub", "bsub"))) or "none")
    for extra, (module, purpose) in _EXTRAS.items():
        if not find_spec(module):
            yield f"for {purpose}, install the {extra} extra"
