"""Collect the warnings about an input that a run logs, so that its result and its batch can show them."""

import logging
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# The warnings of other folders are about storage or the cluster, and say nothing of the result.
_LOGGERS = tuple(f"pipeline.{folder}" for folder in ("sources", "learning", "plan", "stages"))


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.thread = threading.get_ident()
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self.thread and record.getMessage() not in self.messages:
            self.messages.append(record.getMessage())
        # Python prints a warning that no handler takes, but would count this one as a handler.
        if next(_handlers(record.name)) is self and all(isinstance(h, _Collector) for h in _handlers(record.name)):
            (logging.lastResort or logging.NullHandler()).handle(record)


def _handlers(name: str) -> Iterator[logging.Handler]:
    logger: logging.Logger | None = logging.getLogger(name)
    while logger:
        yield from logger.handlers
        logger = logger.parent if logger.propagate else None


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """A list that gains each distinct warning that this thread logs in the block. They are still shown."""
    collector = _Collector()
    for name in _LOGGERS:
        logging.getLogger(name).addHandler(collector)
    try:
        yield collector.messages
    finally:
        for name in _LOGGERS:
            logging.getLogger(name).removeHandler(collector)


@contextmanager
def muted_warnings() -> Iterator[None]:
    """Log nothing about inputs in the block, since each input's own run will say the same."""
    levels = {logger: logger.level for logger in map(logging.getLogger, _LOGGERS)}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def repeat_warnings(messages: Iterable[str]) -> None:
    """Log the warnings of work that an interrupted run had finished."""
    for message in messages:
        logging.getLogger(_LOGGERS[-1]).warning("%s", message)
