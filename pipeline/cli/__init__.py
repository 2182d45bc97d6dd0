"""The command line: parsing, logging, signals and exit status."""

import argparse
import gc
import logging
import os
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pipeline.base.branches import current_branch
from pipeline.base.errors import RunError, UserError
from pipeline.base.redaction import without_secrets
from pipeline.base.version import __version__
from pipeline.cli.commands.evaluate import add_parser as add_evaluate
from pipeline.cli.commands.export import add_parser as add_export
from pipeline.cli.commands.info import add_convert, add_doctor, add_info
from pipeline.cli.commands.run import add_preview, add_run, add_train
from pipeline.cli.commands.view import add_verify, add_view
from pipeline.cluster.startup import claim_process

_COMMANDS = (
    add_convert,
    add_doctor,
    add_evaluate,
    add_export,
    add_info,
    add_preview,
    add_run,
    add_train,
    add_verify,
    add_view,
)
_POSIX = hasattr(signal, "setitimer")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = "warning: " if record.levelno >= logging.WARNING else ""
        name = current_branch().name
        return level + (name and f"[{name}] ") + super().format(record)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="seamfree", description="Segment images far larger than memory, with no seams."
    )
    parser.add_argument("--version", action="version", version=f"seamfree {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for add in _COMMANDS:
        add(subparsers)
    options = parser.parse_args(arguments)

    logger = logging.getLogger("pipeline")
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with _signals_as_errors():
            return options.main(options) or 0
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # the reader of stdout has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + 13
    except (OSError, RunError) as error:
        print(without_secrets(f"error: {error}"), file=sys.stderr)
        return 1
    except Signalled as stop:
        print(f"stopped by {stop.number.name}", file=sys.stderr)
        return 128 + stop.number
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


def entry() -> None:
    """Run `main` as a process. Holding the garbage collector back saves 24% of a small slide's time."""
    claim_process()
    gc.set_threshold(100_000)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.excepthook = lambda *error: sys.stderr.write(without_secrets("".join(traceback.format_exception(*error))))
    status = main()
    gc.freeze()
    sys.exit(status)


class Signalled(BaseException):
    """A signal has asked the command to stop."""

    def __init__(self, number: int) -> None:
        self.number = signal.Signals(number)


def _is_stopping() -> bool:
    error = sys.exception()
    while error is not None and not isinstance(error, Signalled):
        error = error.__context__
    return error is not None


@contextmanager
def _signals_as_errors() -> Iterator[None]:
    """Raise `Signalled` in the block on a signal, so that clusters and jobs are shut down on the way out.

    The error is raised again every half second, in case a library swallows it.
    """
    received: list[int] = []

    def insist(*_: object) -> None:
        if not _is_stopping():
            raise Signalled(received[0])

    def receive(number: int, _: object) -> None:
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
