"""The commands that take a config: `run`, `train` and `preview`."""

import argparse
import logging
import math
import shlex
from typing import TYPE_CHECKING, Any

from pipeline.base.errors import UserError
from pipeline.base.redaction import logger_for
from pipeline.cluster.startup import early_node
from pipeline.results.layers import MODEL, REPORT
from pipeline.store.urls import location

if TYPE_CHECKING:
    from pipeline.config import Config
    from pipeline.results.result import Result

log = logger_for(__name__)


def _add_config_options(parser: argparse.ArgumentParser) -> None:
    """Add the config's path, and the options that change its keys."""
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, such as configs/slide.yaml")
    parser.add_argument("--input", metavar="PATH", help="in place of input.path")
    parser.add_argument("--output", metavar="DIR", help="in place of output.path")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="a dotted key and a YAML value; may be repeated"
    )


def _load_config(options: argparse.Namespace) -> "Config":
    """Load the config, with the keys that the options change."""
    from pipeline.config.load import load_config, parse_setting

    paths = {"input.path": options.input, "output.path": options.output}
    given = [(key, path) for key, path in paths.items() if path is not None]
    return load_config(options.config, [*map(parse_setting, options.set), *given])


def _shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal()):
        raise argparse.ArgumentTypeError("should be I/N, such as 0/10")
    return int(index), int(count)


def add_run(commands: Any) -> None:
    parser = commands.add_parser("run", help="run a config", description="Run a config, or resume its interrupted run.")
    _add_config_options(parser)
    parser.add_argument("--overwrite", action="store_true", help="replace the run that the output folder holds")
    parser.add_argument("--dry-run", action="store_true", help="print the plan, and write nothing")
    parser.add_argument("--shard", type=_shard, metavar="I/N", help="of a batch, take every N-th input, from number I")
    parser.set_defaults(main=_run)


def _run(options: argparse.Namespace) -> int:
    if options.dry_run:
        from pipeline.runs.describe import describe_run

        print(*describe_run(_load_config(options), options.shard), sep="\n")
        return 0
    with early_node():
        config = _load_config(options)
        from pipeline.api.run import run_loaded
        from pipeline.results.batch import SUMMARY, Batch

        outcome = run_loaded(config, options.overwrite, options.shard, options.config)
    log.info("to see the result: %s", shlex.join(["seamfree", "view", str(outcome.path)]))
    if not isinstance(outcome, Batch):
        print(_describe(outcome))
        return 0
    if warned := sum(bool(result.record.warnings) for result in outcome.results.values()):
        log.warning("%s shows warnings for %d of the inputs", outcome.path / REPORT, warned)
    failed = f", {len(outcome.failures)} failed: {', '.join(outcome.failures)}" if outcome.failures else ""
    print(f"{outcome.path / SUMMARY}: {len(outcome.results)} done{failed}")
    return 1 if outcome.failures else 0


def _describe(result: "Result") -> str:
    """Say what a run found, in one line."""
    record = result.record
    found = [f"{count:,} {name}" for name, count in record.counts.items()]
    if record.largest_region_share is not None:
        found[0] += f" (the largest has {100 * record.largest_region_share:.3g}% of the pixels)"
    found += [f"{len(record.kmeans.centers)} clusters"] if record.kmeans else []
    found += [f"{len(record.svm.classes)} classes"] if record.svm else []
    found += [f"{record.zones:,} zones"] if record.zones is not None else []
    seconds = record.seconds["total"]
    megapixels = math.prod(record.image.shape) / 1e6
    return f"{result.path}: {', '.join(found)}; {megapixels:,.1f} Mpx in {seconds:.1f} s on {record.device}"


def add_train(commands: Any) -> None:
    parser = commands.add_parser(
        "train",
        help="train one SVM on several images",
        description="Fit one SVM to the annotations of all inputs, and write model.npz. Use it through svm.model.",
    )
    _add_config_options(parser)
    parser.add_argument("--overwrite", action="store_true", help="segment the images again, for an SVM over regions")
    parser.set_defaults(main=_train)


def _train(options: argparse.Namespace) -> None:
    config = _load_config(options)
    from statistics import fmean

    from pipeline.api.train import train
    from pipeline.config.methods import THINGS
    from pipeline.results.record import SvmSettings

    svm = train(config, options.overwrite)["svm"]
    print(f"{config.output.path}/{MODEL}: {len(svm['classes'])} classes, {svm['support_vectors']:,} support vectors")
    if svm["tried"]:
        print(f"it took {SvmSettings(**svm['settings']).describe()}")
    if svm["held_out"]:
        mean_f1 = fmean(f1 for f1 in svm["f1"].values() if f1 is not None)
        print(
            f"mean F1 {mean_f1:.3f} and accuracy {svm['accuracy']:.3f} on held-out {svm['held_out']} of the annotations"
        )
        over = svm["over"]
        print(f"F1, then {over if over in THINGS else 'pixels'} as predicted:")
        width = max(map(len, svm["classes"]))
        for (name, f1), row in zip(svm["f1"].items(), svm["confusion"], strict=True):
            print(f"  {name:{width}}  {'    -' if f1 is None else f'{f1:.3f}'}", *(f"{count:7,}" for count in row))


def add_preview(commands: Any) -> None:
    parser = commands.add_parser(
        "preview",
        help="try settings on a crop",
        description="Run a crop with content in it for each swept value, and draw the results in OUTPUT/preview.png.",
    )
    _add_config_options(parser)
    parser.add_argument(
        "--sweep",
        action="append",
        default=[],
        metavar="KEY=[V1,V2,...]",
        help="values to try, such as 'meanshift.range_radius=[4,6.5,10]'; several sweeps give every combination",
    )
    parser.add_argument("--size", type=int, metavar="PIXELS", help="the crop's side: by default 384, or 128 in a stack")
    parser.set_defaults(main=_preview)


def _preview(options: argparse.Namespace) -> None:
    config = _load_config(options)
    if options.size is not None and not 16 <= options.size <= 2048:
        raise UserError(f"--size should be from 16 to 2048, not {options.size}")
    from pipeline.api.preview import contact_sheet, preview
    from pipeline.config.load import parse_setting
    from pipeline.results.resume import Inputs
    from pipeline.runs.members import configs_of
    from pipeline.store.bucket import published
    from pipeline.store.guard import Guard

    logging.getLogger("pipeline").setLevel(logging.WARNING)  # every panel would report every stage
    sweeps = list(map(parse_setting, options.sweep))
    shown = preview(config, sweeps, options.size)
    sheet = contact_sheet(shown, len(sweeps[-1][1]) if len(sweeps) > 1 else min(len(shown.panels), 3))
    path = location(config.output.path) / "preview.png"
    for member in configs_of(config, None):
        Guard(Inputs.named_by(member).local).check(path, "choose another output.path")
    try:
        with published(path) as partial:
            sheet.save(partial, "png", compress_level=3)
    except OSError as error:
        raise UserError(f"cannot write to output.path {path.parent}: {error.strerror}") from error
    roi = ", ".join(f"{axis}: {span}" for axis, span in shown.roi.items())
    print(f"{path}: input.roi={{{roi}}}")
    for panel in shown.panels:
        print(" ".join([f"{panel.count:>16}", *panel.settings]))
