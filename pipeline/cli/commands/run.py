"""seamfree run"""

import argparse
import math
from typing import Any

from pipeline.cli.options import add_config_options, config_from


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("run", help="run a config", description="Run a config, or resume its interrupted run.")
    add_config_options(parser)
    parser.add_argument("--overwrite", action="store_true", help="replace the run that the output folder holds")
    parser.set_defaults(main=main)


def main(options: argparse.Namespace) -> None:
    config = config_from(options)
    from pipeline.runner import run

    result = run(config, options.overwrite)
    summary = result.summary
    megapixels, seconds = math.prod(summary["image"]["shape"]) / 1e6, summary["seconds"]["total"]
    print(f"{result.path}: {summary['regions']:,} regions; {megapixels:,.1f} Mpx in {seconds:.1f} s")
