"""Turn a signal into an exception on the main thread, so that clusters and jobs are shut down on the way out."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_POSIX = hasattr(signal, "setitimer")


class Signalled(BaseException):
    """A signal has asked the command to stop."""

    def __init__(self, number: int) -> None:
        self.number = signal.Signals(number)


def _unwinding() -> bool:
    error = sys.exception()
    while error is not None and not isinstance(error, Signalled):
        error = error.__context__
    return error is not None


@contextmanager
def signals_as_errors() -> Iterator[None]:
    """Raise `Signalled` in the block on a signal, and again every half second in case a library swallows it."""
    received: list[int] = []

    def insist(*_: object) -> None:
        if not _unwinding():
            raise Signalled(received[0])

    def receive(number: int, _: FrameType | None) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second one ends the process at once
        received.append(number)
        if _POSIX:
            previous.setdefault(signal.SIGALRM, signal.signal(signal.SIGALRM, insist))
            signal.setitimer(signal.ITIMER_REAL, 0.5, 0.5)
        insist()

    numbers = [signal.SIGINT, signal.SIGTERM]
    if _POSIX and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, receive) for number in numbers}
    try:
        yield
    except Exception:
        if received:
            raise Signalled(received[0]) from None
        raise
    finally:
        if received and _POSIX:
            signal.setitimer(signal.ITIMER_REAL, 0)
        for number, action in previous.items():
            signal.signal(number, action)
