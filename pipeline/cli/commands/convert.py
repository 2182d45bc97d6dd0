"""seamfree convert"""

import argparse
from pathlib import Path
from typing import Any

from pipeline.cli.commands.info import add_image_options, input_from


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "convert",
        help="write an image as OME-Zarr",
        description="Write an image as chunked OME-Zarr 0.5 with a pyramid. It gives the same labels as its source.",
    )
    add_image_options(parser)
    parser.add_argument("output", metavar="OUT.ome.zarr", help="a folder that does not exist yet")
    parser.set_defaults(main=main)


def main(options: argparse.Namespace) -> None:
    config = input_from(options)
    from pipeline.api.convert import convert
    from pipeline.config.base import local_output

    convert(config, Path(local_output(options.output)))
    print(options.output)
