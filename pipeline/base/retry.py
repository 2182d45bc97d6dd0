"""Try again after an error that may pass, as those of networks and shared filesystems do."""

import errno
import functools
import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from pipeline.base.redaction import logger_for

Value = TypeVar("Value")
Arguments = ParamSpec("Arguments")

log = logger_for(__name__)

WAITS = (0.2, 1.0, 4.0)  # seconds before each further try
_LASTING = {
    getattr(errno, name, None)
    for name in "EACCES EDQUOT EFBIG EINVAL EISDIR ELOOP ENAMETOOLONG ENOENT ENOSPC ENOTDIR EPERM EROFS".split()  # noqa: SIM905
}
_NETWORK_LIBRARIES = ("aiohttp", "botocore")


def retry(work: Callable[..., Value], *arguments: Any) -> Value:
    """Call `work`, and a few more times while it ends in an error that may pass. It must be safe to repeat."""
    for wait in WAITS:
        try:
            return work(*arguments)
        except Exception as error:
            if getattr(error, "retried", False) or not may_pass(error):
                raise
            log.warning("trying again after an error: %s", error)
        time.sleep(wait)
    try:
        return work(*arguments)
    except Exception as error:
        error.retried = True  # type: ignore[attr-defined]  # so that an outer `retry` does not multiply the tries
        raise


def retried(work: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """Wrap a function in `retry`."""

    @functools.wraps(work)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Value:
        return retry(lambda: work(*arguments, **keywords))

    return call


def may_pass(error: BaseException, wrapped: bool = False) -> bool:
    """Whether an error, or one that caused it, comes from I/O or a network and may be gone on the next try."""
    status = getattr(error, "status", None)
    if isinstance(status, int):  # of HTTP
        return status >= 500 or status in (408, 429)
    if isinstance(error, ConnectionError | TimeoutError) or type(error).__module__.startswith(_NETWORK_LIBRARIES):
        return True
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno not in _LASTING
    if error.__cause__ is not None and error.__cause__ is not error:
        return may_pass(error.__cause__, wrapped=True)
    # Decoders report a damaged file as an OSError with no number, and a reader has then put it in its own words.
    return type(error) is OSError and not wrapped
