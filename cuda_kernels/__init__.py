"""The kernel sources, in the C that CUDA and OpenCL share."""

from collections.abc import Mapping
from importlib.resources import files
from typing import Literal

Language = Literal["cuda", "opencl"]


def source(language: Language, names: tuple[str, ...], defines: Mapping[str, object]) -> str:
    """One program: its constants, the language's prelude, the common helpers, then the named files."""
    prelude = "prelude.cuh" if language == "cuda" else "prelude.cl"
    parts = [f"#define {name} {value}" for name, value in defines.items()]
    for name in (prelude, "common.cuh", *names):
        parts += [f'#line 1 "{name}"', (files(__name__) / name).read_text(encoding="utf-8")]
    return "\n".join(parts)
