"""The commands that need no config or result: `info` and `convert` for an image, and `doctor` for the machine."""

import argparse
import json
import platform
import shutil
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from pipeline.base.extras import EXTRAS, install_line, missing_modules
from pipeline.base.version import __version__

if TYPE_CHECKING:
    from pipeline.config.input import InputConfig

_LIBRARIES = (
    "numpy",
    "numba",
    "dask",
    "distributed",
    "zarr",
    "tifffile",
    "imagecodecs",
    "rasterio",
    "pyarrow",
    "scikit-learn",
)


def add_info(commands: Any) -> None:
    parser = commands.add_parser("info", help="describe an image", description="Say how seamfree reads an image.")
    _add_image_options(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(main=_info)


def _add_image_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("image", metavar="IMAGE", help="a file, a folder or a URL")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="a key of input, such as input.axes=zyx"
    )


def _input_config(options: argparse.Namespace) -> "InputConfig":
    from pipeline.config.input import InputConfig
    from pipeline.config.load import parse_setting, validate

    keys = {key.removeprefix("input."): value for key, value in map(parse_setting, options.set)}
    return validate(InputConfig, keys | {"path": options.image})


def _info(options: argparse.Namespace) -> None:
    from pipeline.sources import open_image
    from pipeline.sources.survey import notices

    config = _input_config(options)
    image = open_image(config)
    notices.announce_file(image, config)
    info = image.info
    raster = image.raster
    facts = {
        "reader": raster.reader,
        "axes": info.axes,
        "shape": info.shape[-info.ndim :],
        "channels": info.channels,
        "channel_names": info.channel_names,
        "added": image.table.added or None,
        "dtype": info.dtype,
        "rgb": info.rgb,
        "alpha": image.alpha is not None,
        "nodata": json.loads(json.dumps(image.nodata), parse_constant=str),  # JSON has no NaN
        "pixel_size": info.pixel_size,
        "ground_size": info.ground_size,
        "calibration": info.calibration,
        "icc_profile": "has an ICC profile, which is not applied" if raster.has_icc_profile else None,
        "tile": image.tile[-info.ndim :],
        "series": raster.series,
        "series_names": raster.series_names if any(raster.series_names) else None,
        "levels": raster.levels,
        "times": image.lengths.get("t", 1),
        "crs": info.crs,
        "transform": info.transform,
    }
    if options.json:
        print(json.dumps(facts))
        return
    for name, value in facts.items():
        unit = " (scale and offset, which formulas apply)" if name == "calibration" else ""
        if name in ("pixel_size", "ground_size") and value:
            value, unit = ([side / 1e6 for side in value], " m") if info.transform else (value, " um")
        if value is None and name in ("added", "ground_size", "calibration", "icc_profile", "series_names"):
            continue
        print(f"{name + ':':15}{value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}{unit}")


def add_convert(commands: Any) -> None:
    parser = commands.add_parser(
        "convert",
        help="write an image as OME-Zarr",
        description="Write an image as chunked OME-Zarr 0.5 with a pyramid. It gives the same labels as its source.",
    )
    _add_image_options(parser)
    parser.add_argument("output", metavar="OUT.ome.zarr", help="a folder that does not exist yet")
    parser.set_defaults(main=_convert)


def _convert(options: argparse.Namespace) -> None:
    config = _input_config(options)
    from pipeline.api.convert import convert
    from pipeline.config.base import output_path
    from pipeline.store.urls import location

    convert(config, location(output_path(options.output)))
    print(options.output)


def add_doctor(commands: Any) -> None:
    parser = commands.add_parser("doctor", help="report devices, versions and what to install")
    parser.set_defaults(main=_doctor)


def _doctor(_: argparse.Namespace) -> None:
    from pipeline.backends import get_backend, why_unavailable
    from pipeline.base.machine import allowed_cores, allowed_memory
    from pipeline.cluster.gpus import cuda_gpus

    print(f"seamfree {__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}")
    print("libraries: " + ", ".join(f"{name} {_version(name)}" for name in _LIBRARIES))
    print(f"cpu: {allowed_cores()} cores and {allowed_memory() / 2**30:.0f} GiB allowed")
    if reason := why_unavailable("cuda"):
        print(f"cuda: {reason}")
    else:
        print(f"cuda: {get_backend('cuda').device.name}; GPUs to use: {', '.join(cuda_gpus()) or '0'}")
    if find_spec("pyopencl"):
        from pipeline.backends.gpu.opencl import list_devices

        devices = [f"{device.name.strip()} ({device.platform.name})" for device in list_devices(gpu_only=False)]
        print(f"opencl: {', '.join(devices) or 'no device: install the OpenCL driver of your GPU'}")
    print(f"compute.device auto takes: {get_backend('auto').device.kind}")
    print("schedulers: " + (", ".join(filter(shutil.which, ("sbatch", "qsub", "bsub"))) or "none"))
    for name, extra in EXTRAS.items():
        if missing_modules(name):
            print(f"for {extra.purpose}: {install_line(name)}")


def _version(library: str) -> str:
    from importlib import metadata

    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return "is missing"
