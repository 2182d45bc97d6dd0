"""The command line: parsing, logging, signals and exit status."""

import argparse
import gc
import importlib
import logging
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence
from types import FrameType

from pipeline import __version__
from pipeline.cli import commands
from pipeline.errors import RunError, UserError


class _Signalled(BaseException):
    """Unwinds the main thread, so that clusters and jobs are shut down on the way out."""


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno >= logging.WARNING else "") + super().format(record)


def _on_signal(number: int, _: FrameType | None) -> None:
    signal.signal(number, signal.SIG_DFL)  # a second one ends the process at once
    raise _Signalled(number)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="seamfree", description="Segment images far larger than memory, with no seams."
    )
    parser.add_argument("--version", action="version", version=f"seamfree {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}").add_parser(subparsers)
    options = parser.parse_args(arguments)

    logger, handler = logging.getLogger("pipeline"), logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    previous = {number: signal.signal(number, _on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        previous[signal.SIGHUP] = signal.signal(signal.SIGHUP, _on_signal)
    try:
        return options.main(options) or 0
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # the reader of stdout has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + 13
    except (OSError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except _Signalled as stop:
        print(f"stopped by {signal.Signals(stop.args[0]).name}", file=sys.stderr)
        return 128 + stop.args[0]
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
        for number, action in previous.items():
            signal.signal(number, action)


def entry() -> None:
    """`main` as a process. Looking for garbage among the libraries would slow its start and its exit."""
    gc.set_threshold(100_000)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    status = main()
    gc.freeze()
    sys.exit(status)
