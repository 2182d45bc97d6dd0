"""What the light commands import."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import Row

HEAVY = {"dask", "distributed", "numba", "cupy"}


def rows(slide: Path) -> Iterator[Row]:
    imported: set[str] = set()
    for arguments in (["--help"], ["info", str(slide)]):
        line = [sys.executable, "-X", "importtime", "-m", "pipeline", *arguments]
        log = subprocess.run(line, capture_output=True, text=True, check=True).stderr
        imported |= HEAVY & {entry.rpartition("|")[2].strip() for entry in log.splitlines()}
    yield Row(
        "`--help` and `info` import, of Dask, numba and CuPy",
        ", ".join(sorted(imported)) or "none",
        "none",
        not imported,
    )
