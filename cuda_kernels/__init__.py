"""The kernel sources, in the C that CUDA and OpenCL share, and the signatures that they declare."""

import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Literal, NamedTuple

Language = Literal["cuda", "opencl"]


class Parameter(NamedTuple):
    """One parameter of a kernel."""

    name: str
    type: str  # as the source spells it, without qualifiers
    pointer: bool


def source(language: Language, names: tuple[str, ...], defines: Mapping[str, object]) -> str:
    """The text of one program: its constants, the language's prelude, the common helpers, then the named files."""
    prelude = "prelude.cuh" if language == "cuda" else "prelude.cl"
    lines = [f"#define {name} {value}" for name, value in defines.items()]
    for name in (prelude, "common.cuh", *names):
        lines += [f'#line 1 "{name}"', _read(name)]
    return "\n".join(lines)


@cache
def signatures(name: str) -> dict[str, tuple[Parameter, ...]]:
    """The parameters of each kernel in a file. A kernel's declaration starts a line with `KERNEL`."""
    declarations = re.findall(r"^KERNEL (\w+)\(([^)]*)\)", _read(name), re.MULTILINE)
    return {kernel: tuple(map(_parameter, parameters.split(","))) for kernel, parameters in declarations}


def _parameter(declaration: str) -> Parameter:
    type_name, name = (word for word in re.findall(r"\w+", declaration) if word not in ("GLOBAL", "const", "RESTRICT"))
    return Parameter(name, type_name, "*" in declaration)


def _read(name: str) -> str:
    return (files(__name__) / name).read_text(encoding="utf-8")
