"""Collect the damage that tifffile logs. It raises no error for lost pages, lost metadata or a short tile."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNS = (
    "corrupted file",
    "invalid value offset",
    "OME series failed to read",
)  # some releases log these as mere warnings
_listener = threading.local()


@contextmanager
def logged_damage() -> Iterator[list[str]]:
    """The damage that tifffile reports on this thread during the block, in which it logs nothing."""
    damage: list[str] = []
    outer, _listener.damage = getattr(_listener, "damage", None), damage
    try:
        yield damage
    finally:
        _listener.damage = outer


def _keep(record: logging.LogRecord) -> bool:
    if (damage := getattr(_listener, "damage", None)) is None:
        return True
    message = record.getMessage()
    if record.levelno >= logging.ERROR or any(sign in message for sign in _SIGNS):
        damage.append(message.rpartition("> ")[2].removesuffix(" padded"))
    return False


logging.getLogger("tifffile").addFilter(_keep)
