"""The arguments of a kernel launch: given by name, and checked against the kernel's signature in its source."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral, Real
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

import cuda_kernels
from pipeline.base.geometry import Vec

_VEC = np.dtype([("z", np.int32), ("y", np.int32), ("x", np.int32)])


@dataclass(frozen=True)
class Buffer:
    """A C-contiguous array on the device. Its memory goes back to the runtime's pool with the last reference."""

    memory: Any
    shape: tuple[int, ...]
    dtype: np.dtype


def c_type(dtype: np.dtype) -> str:
    """The preludes' name for a NumPy type."""
    return {"f4": "float", "f8": "double"}.get(f"{dtype.kind}{dtype.itemsize}", f"{dtype.kind}{8 * dtype.itemsize}")


class _Kind(NamedTuple):
    """What one type of parameter takes."""

    description: str
    accepts: Callable[[Any], bool]
    convert: Callable[[Any], Any]  # to what CuPy and pyopencl pass to a kernel


@lru_cache(maxsize=1024)
def _vec(value: Vec) -> np.ndarray:
    return np.array([value], _VEC)


def _is_integer(value: Any) -> bool:
    return isinstance(value, Integral)


def _is_vec(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 3 and all(map(_is_integer, value))


_POINTER = _Kind("a Buffer", lambda value: isinstance(value, Buffer), attrgetter("memory"))
_BY_VALUE = {
    "Vec": _Kind("a tuple of three integers", _is_vec, _vec),
    "int": _Kind("an integer", _is_integer, np.int32),
    "i64": _Kind("an integer", _is_integer, np.int64),
    "u64": _Kind("an integer", _is_integer, np.uint64),
    "float": _Kind("a number", lambda value: isinstance(value, Real), np.float32),
    "double": _Kind("a number", lambda value: isinstance(value, Real), np.float64),
}


class Signature:
    """A kernel's parameters. `defines` resolves the types that are constants of its program, such as VALUE."""

    def __init__(self, files: tuple[str, ...], kernel: str, defines: Mapping[str, object]) -> None:
        declared = {name: each for file in files for name, each in cuda_kernels.signatures(file).items()}
        if kernel not in declared:
            raise TypeError(f"there is no kernel {kernel} in {', '.join(files)}")
        self._kernel = kernel
        self._kinds = {
            name: _POINTER if pointer else _BY_VALUE[str(defines.get(type_name, type_name))]
            for name, type_name, pointer in declared[kernel]
        }
        self._conversions = [(name, kind.convert) for name, kind in self._kinds.items()]
        self._checked = False

    def bind(self, arguments: Mapping[str, Any]) -> tuple[Any, ...]:
        """The arguments in the kernel's order and types. Names are checked on every call, and kinds on the first."""
        if not self._checked or arguments.keys() != self._kinds.keys():
            self._check(arguments)
            self._checked = True
        return tuple([convert(arguments[name]) for name, convert in self._conversions])

    def _check(self, arguments: Mapping[str, Any]) -> None:
        problems = [f"it has no parameter {name}" for name in arguments if name not in self._kinds]
        for name, kind in self._kinds.items():
            if name not in arguments:
                problems.append(f"{name} is missing")
            elif not kind.accepts(arguments[name]):
                problems.append(f"{name} should be {kind.description}, not {type(arguments[name]).__name__}")
        if problems:
            raise TypeError(f"cannot launch the kernel {self._kernel}: {'; '.join(problems)}")
