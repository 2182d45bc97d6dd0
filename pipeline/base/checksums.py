"""Checksums of bytes, files and JSON documents. All are CRC-32, as in zlib."""

import json
import zlib
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np

_KEY = "checksum"
_SHORT = 5000  # bytes
_READ_BYTES = 2**22


def crc(data: Any, before: int = 0) -> int:
    """The CRC-32 of bytes or of a contiguous array. `before` is that of the bytes that come before them."""
    octets = data.reshape(-1).view(np.uint8) if isinstance(data, np.ndarray) else np.frombuffer(data, np.uint8)
    # libdeflate is several times as fast, but always gives up the GIL, which takes longer than a short checksum.
    return (zlib.crc32 if len(octets) < _SHORT else imagecodecs.deflate_crc32)(octets.data, before)


def checksum_of(data: Any) -> str:
    """A file's checksum from its content: its length in bytes, a colon, and its CRC-32 in hexadecimal."""
    return f"{memoryview(data).nbytes}:{crc(data):08x}"


def checksum_of_file(path: Path) -> str:
    """As `checksum_of`, reading a little at a time."""
    length = value = 0
    with path.open("rb", buffering=0) as file:
        while data := file.read(_READ_BYTES):
            length, value = length + len(data), crc(data, value)
    return f"{length}:{value:08x}"


def sealed(document: dict[str, Any]) -> dict[str, Any]:
    """A JSON document with one more key, the checksum of all the others. Its layout in a file does not count."""
    content = {key: value for key, value in document.items() if key != _KEY}
    return content | {_KEY: checksum_of(json.dumps(content, sort_keys=True).encode())}


def is_sealed(document: dict[str, Any]) -> bool:
    """Whether a document is as `sealed` returned it."""
    return document.get(_KEY) == sealed(document)[_KEY]
