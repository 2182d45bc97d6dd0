"""tifffile only logs much of the damage that it meets, and goes on: with fewer pages, no metadata or a padded tile."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_DAMAGE = ("corrupted file", "invalid value offset")  # some releases log these as mere warnings
_listener = threading.local()


@contextmanager
def logged_faults() -> Iterator[list[str]]:
    """The damage that tifffile reports on this thread during the block, in which it logs nothing."""
    faults: list[str] = []
    outer, _listener.faults = getattr(_listener, "faults", None), faults
    try:
        yield faults
    finally:
        _listener.faults = outer


def _keep(record: logging.LogRecord) -> bool:
    if (faults := getattr(_listener, "faults", None)) is None:
        return True
    message = record.getMessage()
    if record.levelno >= logging.ERROR or any(sign in message for sign in _DAMAGE):
        faults.append(message.rpartition("> ")[2].removesuffix(" padded"))
    return False


logging.getLogger("tifffile").addFilter(_keep)
