"""seamfree export"""

import argparse
import math
import re
from functools import partial
from typing import TYPE_CHECKING, Any

from pipeline.base.errors import UserError
from pipeline.base.limits import MAX_PIXELS
from pipeline.base.redaction import logger_for
from pipeline.results.layers import OBJECTS, REGIONS, Layer
from pipeline.store.urls import expanded

if TYPE_CHECKING:
    from pipeline.export.cutout import Options
    from pipeline.results.result import Result
    from pipeline.sources.info import ImageInfo

log = logger_for(__name__)


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "export",
        help="write a result for a viewer, a GIS or Scanpy",
        description="Write a layer of a result as outlines, pixels or rows. A SIZE or LENGTH is in pixels of the "
        "result, or has a unit, as in 12um2.",
    )
    parser.add_argument("result", metavar="RESULT", help="the output folder of a run; for .h5ad, also of a batch")
    parser.add_argument(
        "--layer", default=REGIONS.name, help="a layer of the result, such as cells or classes; or zones"
    )
    add = parser.add_argument
    add(
        "--to",
        required=True,
        metavar="FILE",
        help="a .geojson, .geojson.gz, .gpkg, .geoparquet, .ome.tif, .tif, .csv or .h5ad",
    )
    add("--scale", type=float, help="with --layer objects: take the objects at this scale, from the stored hierarchy")
    add("--roi", help="a part, in level-0 pixels of the uncropped image, such as y=0:8000,x=2000:6000")
    add(
        "--min-area",
        default="0",
        metavar="SIZE",
        help="leave out smaller regions, objects, instances, or patches of a class",
    )
    add("--min-hole", default="0", metavar="SIZE", help="fill smaller holes in outlines")
    add("--simplify", default="0", metavar="LENGTH", help="smooth away steps of about this size")
    add("--split", action="store_true", help="write each connected patch as a feature of its own")
    add("--force", action="store_true", help="write more than a viewer is likely to load")
    parser.set_defaults(main=main)


def main(options: argparse.Namespace) -> None:
    from pipeline.base.progress import compiling_announced
    from pipeline.config.base import output_path
    from pipeline.export import ZONES_LAYER, export, export_batch, export_zones
    from pipeline.export.cutout import Options

    output_path(options.to)  # it refuses a URL that cannot be written to
    if not 0 <= (options.scale or 0) < math.inf:
        raise UserError(f"--scale should be a number of 0 or more, not {options.scale}")
    to = expanded(options.to)
    results, is_batch = finished_results(options.result)
    result = results[0]
    if is_batch and (options.layer == ZONES_LAYER or options.scale is not None):
        raise UserError(f"--layer zones and --scale take one result of the batch, such as {result.path}")
    if options.layer == ZONES_LAYER:
        if options.scale is not None or _chosen(options, result, REGIONS) != Options(force=options.force):
            raise UserError("zones are exported whole, as they were drawn: give only --layer and --to")
        print(f"{to}: {export_zones(result, to)}")
        return
    if (layer := result.described(options.layer)).kind == "image":
        raise UserError(
            f"--layer {layer.name} holds no labels, and viewers open {result.store.path(layer.key)} as it is"
        )
    if is_batch:
        print(f"{to}: {export_batch([(each, _chosen(options, each, layer)) for each in results], layer, to)}")
        return
    remake = None
    if options.scale is not None:
        if layer != OBJECTS:
            raise UserError("--scale is for --layer objects")
        if options.scale != result.record.config["objects"]["scale"]:
            from pipeline.methods.objects import objects_at

            remake = partial(objects_at, result, options.scale)
    with compiling_announced():  # the first export of outlines compiles their tracing
        print(f"{to}: {export(result, layer, to, _chosen(options, result, layer), remake)}")


def finished_results(path: str) -> tuple[list["Result"], bool]:
    """Open a result, or those of a batch. Returns also whether it is a batch."""
    from pipeline.results.batch import read_summary, results_in
    from pipeline.results.result import Result
    from pipeline.store.bucket import store_at

    folder = expanded(path)
    if (folders := results_in(folder)) == [folder]:
        return [Result(folder)], False
    if failed := [name for name, row in read_summary(store_at(folder)).items() if row.get("status") != "done"]:
        log.warning("these inputs failed in the batch, and are left out: %s", ", ".join(failed))
    return list(map(Result, folders)), True


def _chosen(options: argparse.Namespace, result: "Result", layer: Layer) -> "Options":
    """Convert the options to the pixels of a result."""
    from pipeline.export.cutout import Options
    from pipeline.sources.placement.units import to_ground

    image = result.record.image
    min_area = round(_pixels("--min-area", options.min_area, image, image.axes if layer.is_label_set else "yx"))
    min_ground = to_ground(_size(options.min_area), image) if layer.is_label_set else None
    return Options(
        _parse_roi(options.roi),
        min_area=0 if min_ground else min_area,
        min_hole=round(_pixels("--min-hole", options.min_hole, image, "yx")),
        simplify=_pixels("--simplify", options.simplify, image, "x"),
        split=options.split,
        force=options.force,
        min_ground=min_ground,
    )


def _size(text: str) -> float | str:
    """Read a number of pixels, and leave a value with a unit as it is."""
    try:
        return float(text)
    except ValueError:
        return text


def _pixels(flag: str, text: str, image: "ImageInfo", axes: str) -> float:
    from pipeline.config.units import quantity
    from pipeline.sources.placement.units import to_pixels

    size = _size(text)
    value = -1 if isinstance(size, str) and not quantity(size).dimensions else to_pixels(flag, size, image, axes)
    if not 0 <= value <= MAX_PIXELS:
        raise UserError(f"{flag} should be from 0 to {MAX_PIXELS:,} pixels, or have a unit, not {text}")
    return value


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
