"""The command line: parsing, logging, signals and exit status."""

import argparse
import gc
import importlib
import logging
import os
import pkgutil
import sys
from collections.abc import Sequence

from pipeline.base.branches import current_branch
from pipeline.base.errors import RunError, UserError
from pipeline.base.version import __version__
from pipeline.cli import commands
from pipeline.cli.signals import Signalled, signals_as_errors


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level, name = "warning: " if record.levelno >= logging.WARNING else "", current_branch().name
        return level + (name and f"[{name}] ") + super().format(record)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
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
    try:
        with signals_as_errors():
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
    except Signalled as stop:
        print(f"stopped by {stop.number.name}", file=sys.stderr)
        return 128 + stop.number
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


def entry() -> None:
    """Run `main` as a process. The garbage collector is held back, since it would slow the start and the exit."""
    gc.set_threshold(100_000)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    status = main()
    gc.freeze()
    sys.exit(status)
