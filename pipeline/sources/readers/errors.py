"""Turn the errors of the libraries that read files into messages for the user."""

from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.base.errors import RunError, UserError


@contextmanager
def errors_named(path: str) -> Iterator[None]:
    """Raise any error of the block as a `UserError` that names the file, with the original error as its cause."""
    try:
        yield
    except (UserError, RunError, MemoryError):
        raise
    except Exception as error:  # a damaged file can fail anywhere, and each library has errors of its own
        raise UserError(f"cannot read {path}: {reason(error)}") from error


def reason(error: BaseException) -> str:
    """The first cause of an error, in one line."""
    while error.__cause__ is not None:
        error = error.__cause__
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    text = " ".join(str(error).split())[:300]
    return text if text and not isinstance(error, LookupError) else f"it may be damaged or cut off ({error!r:.100})"
