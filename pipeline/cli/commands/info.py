"""seamfree info"""

import argparse
import json
from typing import Any


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("info", help="describe an image", description="Say how seamfree reads an image.")
    parser.add_argument("image", metavar="IMAGE")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(main=main)


def main(options: argparse.Namespace) -> None:
    from pipeline.config import validate
    from pipeline.config.input import InputConfig
    from pipeline.sources import open_image

    image = open_image(validate(InputConfig, {"path": options.image}))
    info = image.info
    facts = {
        "axes": info.axes,
        "shape": info.shape[-info.ndim :],
        "channels": info.channels,
        "channel_names": image.raster.channel_names or None,
        "dtype": info.dtype,
        "rgb": info.rgb,
        "pixel_size": info.pixel_size,
        "tile": image.tile[-info.ndim :],
        "crs": None,
        "transform": None,
    }
    if options.json:
        print(json.dumps(facts))
    else:
        for name, value in facts.items():
            print(f"{name + ':':15}{value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}")
