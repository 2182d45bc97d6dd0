"""seamfree export"""

import argparse
import re
from pathlib import Path
from typing import Any

from pipeline.base.errors import UserError
from pipeline.base.limits import MAX_PIXELS
from pipeline.results.layers import LABEL_LAYERS, REGIONS


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "export",
        help="write a result for a viewer",
        description="Write a layer of a result as outlines, pixels or rows.",
    )
    parser.add_argument("result", metavar="RESULT", help="the output folder of a run")
    parser.add_argument("--layer", choices=LABEL_LAYERS, default=REGIONS.name)
    add = parser.add_argument
    add("--to", required=True, metavar="FILE", help="a .geojson, .geojson.gz, .gpkg, .ome.tif, .tif or .csv")
    add("--roi", help="a part, in level-0 pixels of the uncropped image, such as y=0:8000,x=2000:6000")
    add("--min-area", type=int, default=0, metavar="PIXELS", help="leave out smaller regions, or patches of a class")
    add("--min-hole", type=int, default=0, metavar="PIXELS", help="fill smaller holes in outlines")
    add("--simplify", type=float, default=0, metavar="PIXELS", help="smooth away steps of about this size")
    add("--split", action="store_true", help="write each connected patch as a feature of its own")
    add("--force", action="store_true", help="write more than a viewer is likely to load")
    parser.set_defaults(main=main)


def main(options: argparse.Namespace) -> None:
    from pipeline.export import Options, export
    from pipeline.results.result import Result

    lengths = {name: getattr(options, name) for name in ("min_area", "min_hole", "simplify")}
    for name, value in lengths.items():
        if not 0 <= value <= MAX_PIXELS:
            raise UserError(f"--{name.replace('_', '-')} should be from 0 to {MAX_PIXELS:,}, not {value}")
    chosen = Options(_parse_roi(options.roi), **lengths, split=options.split, force=options.force)
    to = Path(options.to).expanduser()
    print(f"{to}: {export(Result(options.result), LABEL_LAYERS[options.layer], to, chosen)}")


def _parse_roi(text: str | None) -> dict[str, tuple[int, int]]:
    roi: dict[str, tuple[int, int]] = {}
    for span in [] if text is None else text.replace(" ", "").lower().split(","):
        match = re.fullmatch(r"([zyx])=(\d{1,15}):(\d{1,15})", span)
        if not match or match[1] in roi or int(match[2]) >= int(match[3]):
            raise UserError(
                f"--roi should be AXIS=START:STOP for any of z, y and x, such as y=0:512,x=0:512, not {text!r}"
            )
        roi[match[1]] = (int(match[2]), int(match[3]))
    return roi
