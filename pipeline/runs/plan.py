"""The plan: all that is decided before the first chunk runs. The same files and config always give the same steps."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipeline.base.device import DeviceChoice, Hardware
from pipeline.base.errors import UserError
from pipeline.base.geometry import Grid, Vec
from pipeline.base.limits import MAX_WINDOW, check_chunk_count
from pipeline.base.redaction import logger_for
from pipeline.cluster.executor import ThreadExecutor
from pipeline.config import Config
from pipeline.methods.meanshift.reuse import without_stale_regions
from pipeline.methods.meanshift.settings import with_range_radius
from pipeline.results.layers import REPORT, Layer
from pipeline.results.record import ChunksRecord, Findings
from pipeline.results.resume import Inputs
from pipeline.results.verify import refuse_lost_shards
from pipeline.runs.inherit import calibrated, resolve_settings
from pipeline.runs.steps import steps_of
from pipeline.sources import FileSource, Source
from pipeline.sources.image import Image
from pipeline.sources.survey.scaling import choose_measured
from pipeline.store.local import LocalStore
from pipeline.tasks import NOTHING_SHARED, Setup, Shared, Step, needed_for, run_steps
from pipeline.tasks.runner import StageRunner
from pipeline.tasks.sizing import Costs, choose_chunk

log = logger_for(__name__)


@dataclass(frozen=True)
class Plan:
    """The steps of one image, and the chunk that they run with."""

    config: Config  # as it was given
    setup: Setup
    steps: list[Step]
    costs: Costs
    chunks: Grid

    @property
    def layers(self) -> list[Layer]:
        """The layers of the result, with the label sets that cover the image first."""
        made = [step.makes for step in self.steps if step.makes]
        return sorted(made, key=lambda layer: not (layer.is_label_set and layer.covers))

    @property
    def entries(self) -> list[str]:
        """The files and folders at the top of the result."""
        others = [step.writes for step in self.steps if step.writes]
        return [*(entry for layer in self.layers for entry in layer.entries), *others, REPORT]

    def findings(self, runner: StageRunner) -> Findings:
        """Collect what the steps found."""
        config, meanshift = self.config, self.setup.config.meanshift
        reused = next((runner.reused[step.name] for step in self.steps if step.name in runner.reused), 0)
        shape = list(self.chunks.box_shape[-self.setup.info.ndim :])
        return Findings(
            layers=self.layers,
            chunks=ChunksRecord(total=len(self.chunks), reused=reused, shape=shape),
            meanshift=meanshift if config.learns or config.objects or meanshift != config.meanshift else None,
            **runner.entries,
        )


def as_it_runs(config: Config, source: FileSource, shared: Shared = NOTHING_SHARED) -> tuple[Config, FileSource]:
    """Calibrate a source as its config asks, and put mean shift in place of a `regions_from` that is out of date."""
    source = calibrated(config, source, shared)
    return without_stale_regions(config, source.open()) if config.regions_from else config, source


def make_plan(
    config: Config, image: Image, hardware: Hardware, shared: Shared = NOTHING_SHARED, chunk: Vec | None = None
) -> Plan:
    """Resolve a config against its image and the workers, and refuse what cannot run. A resumed run gives its chunk."""
    refuse_lost_shards(path for (path,) in Inputs.named_by(config).paths.values())
    scaling, meanshift = resolve_settings(config, image, shared.ranges)
    meanshift = meanshift and with_range_radius(meanshift, image, scaling, shared.range_radius)
    info = replace(image.info, measured=choose_measured(image, _measured_channels(config, image)))
    setup = Setup(config.model_copy(update={"meanshift": meanshift}), image, info, scaling, shared)
    steps = steps_of(setup)
    if info.measured and not (config.zones or any(step.makes and step.makes.is_label_set for step in steps)):
        log.warning("measure.channels is not used, since there are no regions, instances or zones to measure")

    costs = Costs(info, tuple(step.cost for step in steps))
    chunk = chunk or choose_chunk(config.compute.chunk, costs, image.tile, hardware)
    if math.prod(chunk) > MAX_WINDOW:
        raise UserError(f"compute.chunk holds {math.prod(chunk):,} pixels, past the limit of {MAX_WINDOW:,}")
    for cost in costs.steps:
        if cost.halo and (window := costs.pixels(chunk, cost.halo)) > MAX_WINDOW:
            raise UserError(
                f"a chunk and its halo hold {window:,} pixels, past the limit of {MAX_WINDOW:,}: "
                f"lower compute.chunk or {cost.halo_key}"
            )
    check_chunk_count(info.shape, chunk)
    return Plan(config, setup, steps, costs, Grid(info.shape, chunk))


def _measured_channels(config: Config, image: Image) -> list[int | str]:
    """List the channels of `measure.channels`, and then those that only `positive` names."""
    listed = list(config.measure.channels or ())
    known = {*image.channels, *(image.channel_index("measure.channels", each) for each in listed)}
    for name, rule in (config.positive or {}).items():
        if (channel := image.channel_index(f"positive.{name}.channel", rule.channel)) not in known:
            known.add(channel)
            listed.append(rule.channel)
    return listed


@contextmanager
def run_here(
    config: Config, source: Source, wanted: str, device: DeviceChoice | None = None
) -> Iterator[tuple[Plan, StageRunner, dict[str, Any]]]:
    """Run one step and all that it needs on this process's threads. Their files last until the block ends."""
    executor = ThreadExecutor()
    device = device or config.compute.device
    plan = make_plan(config, source.open(), executor.hardware(device))
    with tempfile.TemporaryDirectory(prefix="seamfree-") as folder:
        runner = StageRunner.alone(
            executor, source, plan.setup.info, LocalStore(Path(folder)), plan.chunks.box_shape, device
        )
        yield plan, runner, run_steps(runner, needed_for(plan.steps, [wanted]))
