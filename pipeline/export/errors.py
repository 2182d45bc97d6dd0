"""The error for a file that GDAL could not finish."""

from pathlib import Path


def write_failure(path: Path, reason: str) -> OSError:
    """An error like those of the other writers. GDAL does not pass on the system's error number, so it names both."""
    return OSError(f"cannot write {path.name} ({reason:.100}): the disk may be full, or the file past a size limit")
