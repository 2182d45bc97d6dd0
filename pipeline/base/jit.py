"""The decorators that compile host loops with numba."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numba
import numba.extending
from numba.cpython.unsafe.numbers import trailing_zeros

__all__ = ["bit_count", "inline", "jit", "load_numba", "trailing_zeros"]


def jit(function: Callable[..., Any]) -> Any:
    """Compile a function with numba. It releases the GIL, and is cached on disk where there is a folder to write to."""
    try:
        return numba.njit(function, nogil=True, cache=True, error_model="numpy")
    except RuntimeError:  # a read-only install with a read-only home
        return numba.njit(function, nogil=True, error_model="numpy")


def inline(function: Callable[..., Any]) -> Any:
    """Compile a helper into its callers. Their cache does not notice an edit to a helper in another file."""
    return numba.njit(function, inline="always", error_model="numpy")


@numba.extending.intrinsic
def bit_count(_: Any, value: Any) -> Any:
    """The number of set bits of an integer, as int64. It is for compiled code alone."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.cast(builder, builder.ctpop(arguments[0]), value, signature.return_type)

    return numba.int64(value), generate


def _skip_blas() -> None:
    """Spare numba's start the import of scipy.linalg. It takes half of the time, and only `np.convolve` gains."""
    if "numba.np.arraymath" not in sys.modules:
        linalg = import_module("numba.np.linalg")
        ensure_blas, linalg.ensure_blas = linalg.ensure_blas, _no_blas  # type: ignore[attr-defined]
        try:
            import_module("numba.np.arraymath")
        finally:
            linalg.ensure_blas = ensure_blas  # type: ignore[attr-defined]


def _no_blas() -> None:
    raise ImportError


def load_numba() -> None:
    """Start numba ahead of need: the first call of any compiled function takes it half a second."""
    _skip_blas()
    _nothing()


@jit
def _nothing() -> None:
    pass
