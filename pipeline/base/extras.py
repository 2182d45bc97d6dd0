"""The optional extras of the package, and importing a module that one of them brings."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

from pipeline.base.errors import UserError


@dataclass(frozen=True)
class Extra:
    """A group of optional dependencies, as pyproject.toml names it."""

    modules: tuple[str, ...]  # the top-level modules that it brings
    purpose: str  # for `doctor`


EXTRAS = {
    "opencl": Extra(("pyopencl",), "AMD and Intel GPUs"),
    "hpc": Extra(("dask_jobqueue",), "SLURM, PBS, SGE and LSF jobs"),
    "geo": Extra(("rasterio", "pyogrio"), "GeoPackage and map coordinates"),
}


def install_line(extra: str) -> str:
    """The command that installs an extra."""
    return f'pip install ".[{extra}]" in a clone of seamfree'


def require(module: str, purpose: str) -> Any:
    """Import a module of an extra. If it is missing, the error says that `purpose` needs it, and how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        extra = next(name for name, each in EXTRAS.items() if module.partition(".")[0] in each.modules)
        raise UserError(f"{purpose} needs the {extra} extra, which is not installed: {install_line(extra)}") from error
