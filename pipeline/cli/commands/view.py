"""The commands that look at a result: `view` and `verify`."""

import argparse
import socket
import sys
import time
from contextlib import nullcontext
from typing import Any
from urllib.parse import urlsplit

from pipeline.base.errors import UserError
from pipeline.base.redaction import logger_for
from pipeline.base.tokens import for_printing
from pipeline.store.urls import Location, expanded

log = logger_for(__name__)

PORT = 8750


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**16):
        raise argparse.ArgumentTypeError("should be a number from 0 to 65535")
    return int(text)


def add_view(commands: Any) -> None:
    parser = commands.add_parser(
        "view",
        help="see a result in the browser, correct it, and train again",
        description="Serve a page on this machine that shows a result over its input. Ctrl-C stops it.",
    )
    parser.add_argument("result", metavar="RESULT", help="the output folder of a run, or of a batch")
    parser.add_argument("--port", type=_port, default=PORT, metavar="N", help=f"{PORT}; if it is in use, any free one")
    parser.add_argument("--no-browser", action="store_true", help="only print the address")
    parser.add_argument("--annotations", metavar="FILE", help="the GeoJSON file to draw in; by default beside RESULT")
    parser.add_argument("--input", metavar="PATH", help="where the run's input is now, if it has moved")
    parser.set_defaults(main=_view)


def _view(options: argparse.Namespace) -> None:
    from pipeline.viewer.cache import share_one_heap
    from pipeline.viewer.catalog import Catalog
    from pipeline.viewer.server import HOST, browser_on, serve

    share_one_heap()
    catalog = Catalog(expanded(options.result), options.annotations, options.input)
    with serve(catalog, options.port) as address, for_printing(address, [sys.stdout]) as printed:
        print(printed, flush=True)
        port = urlsplit(address).port
        log.info("from another machine, first run: ssh -N -L %d:%s:%d %s", port, HOST, port, socket.gethostname())
        log.info("Ctrl-C stops the viewer")
        with nullcontext() if options.no_browser else browser_on(address):
            while True:
                time.sleep(3600)


def add_verify(commands: Any) -> None:
    parser = commands.add_parser(
        "verify",
        help="check the files of a result",
        description="Check that every file of a result is as its run left it. The exit status is 2 if one is not.",
    )
    parser.add_argument("result", metavar="RESULT", help="the output folder of a run, or of a batch")
    parser.set_defaults(main=_verify)


def _verify(options: argparse.Namespace) -> int:
    from pipeline.results.batch import results_in

    sound = [_is_intact(folder) for folder in results_in(expanded(options.result))]
    return 0 if all(sound) else 2


def _is_intact(folder: Location) -> bool:
    from pipeline.results.result import Result
    from pipeline.results.verify import UNCHECKED, problems_in

    try:
        result = Result(folder)
        problems = problems_in(result)
    except UserError as error:
        problems = [str(error)]
    for problem in problems:
        print(f"error: {problem}", file=sys.stderr)
    if not problems:
        intact = f"all {len(result.files.checksums) + 1:,} files are as the run left them"
        print(f"{folder}: {UNCHECKED if result.record.format == 1 else intact}")
    return not problems
