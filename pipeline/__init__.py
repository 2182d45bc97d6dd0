"""seamfree: segment images far larger than memory, with the same labels for any chunking, cluster or device."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.arrays import segment
    from pipeline.errors import UserError
    from pipeline.points import kernel_matrix, nearest_centers
    from pipeline.results.result import Result
    from pipeline.runner import run

__version__ = "0.1.0"
__all__ = ["Result", "UserError", "kernel_matrix", "nearest_centers", "run", "segment"]

# Imported on first use, so that `--help` and `info` load no Dask, numba or CuPy.
_HOMES = {
    "Result": "results.result",
    "UserError": "errors",
    "kernel_matrix": "points",
    "nearest_centers": "points",
    "run": "runner",
    "segment": "arrays",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
    return getattr(import_module(f"pipeline.{_HOMES[name]}"), name)
