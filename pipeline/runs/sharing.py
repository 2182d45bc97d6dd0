"""What a batch shares: its colours, its range radius, and the range and the centres of its k-means.

They follow from all inputs of the batch, whichever shard asks. The first to ask works them out, and stores them.
"""

import hashlib
import math
import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from pydantic import TypeAdapter

from pipeline.algorithms.markers import CellSample, MarkerScale
from pipeline.base.errors import DamagedError, SetupError, UserError
from pipeline.base.redaction import logger_for, without_secrets
from pipeline.base.retry import retry
from pipeline.base.version import __version__
from pipeline.base.warning_log import muted_warnings
from pipeline.cluster.executor import Executor
from pipeline.cluster.start import Start
from pipeline.config import Config
from pipeline.config.methods import THINGS
from pipeline.methods import kmeans
from pipeline.methods.meanshift.settings import automatic_radius, common_radius
from pipeline.results.resume import Inputs
from pipeline.runs.inherit import calibrated, reference_colours, resolve_settings
from pipeline.runs.members import for_one_image
from pipeline.runs.plan import Plan, make_plan
from pipeline.runs.reach import Reach
from pipeline.sources import FileSource
from pipeline.sources.channels.correction import Colours
from pipeline.sources.survey import survey_colours, survey_ranges
from pipeline.store import Store, json_bytes, read_json
from pipeline.store.files import is_sealed, sealed
from pipeline.store.urls import Url, is_within, location
from pipeline.tasks import NOTHING_SHARED, Shared, needed_for, run_steps, spanning, with_repairs
from pipeline.tasks.runner import StageRunner
from pipeline.tasks.sizing import reduction_budget

log = logger_for(__name__)

MAX_SHARED_PIXELS = 2**42  # so many, times a limb of a squared distance, fit int64
_SAMPLE, _LEAST_SAMPLE = 2**16, 64  # cells that the scale of their features is fitted to: in all, and of each input
_RECORD = "shared.json"
_SHARED = TypeAdapter(Shared)

Found = TypeVar("Found")


@dataclass
class _Member:
    """An input that takes part."""

    config: Config
    source: FileSource


def shared_values(configs: list[Config], store: Store, start: Start) -> Shared:
    """Give the values that all inputs of a batch share. `store` is for the work and the outcome."""
    key, lock = _key(configs), store.lock("")
    while (stored := _stored(store, key)) is None and not lock.acquire():
        time.sleep(random.uniform(0.1, 2))  # another shard is at it
    if stored is not None:
        return stored
    try:
        if (shared := _stored(store, key)) is None:
            log.info("looking at all %d inputs, for what they share", len(configs))
            with muted_warnings():
                shared = _work_out(configs, store.temporary(f"work-{key}"), start)
            record = {"key": key, "values": _SHARED.dump_python(shared, mode="json")}
            store.put(_RECORD, json_bytes(sealed(record)), sync=True)
        for name in store.names():
            if name.startswith("work-"):
                store.delete_tree(name)
        return shared
    finally:
        lock.release()


def _key(configs: list[Config]) -> str:
    """A digest that changes with any key or file that the values may follow from."""
    facts: list[object] = [__version__]
    for config in configs:
        facts.append(without_secrets(config.model_dump_json(exclude={"compute", "cluster", "output", "zones"})))
        with suppress(UserError):
            scans = retry(Inputs.remaining(config.model_copy(update={"zones": None})).scan, False)
            facts += [(each.fingerprint, each.changes) for each in scans.values()]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _stored(store: Store, key: str) -> Shared | None:
    record = read_json(store, _RECORD)
    return _SHARED.validate_python(record["values"]) if is_sealed(record) and record["key"] == key else None


def _work_out(configs: list[Config], work: Store, start: Start) -> Shared:
    """Each step builds on those before it. An input that fails in one is left out from there on."""
    config, shared, members = configs[0], NOTHING_SHARED, []
    for each in configs:
        with suppress(UserError):  # it fails again in its turn
            own = for_one_image(each.model_copy(update={"zones": None}))
            members.append(_Member(own, retry(FileSource.of, own, True)))
    if config.features.calibrate == "batch" and (colours := [*filter(None, _each(members, _colours))]):
        shared = replace(shared, colours=Colours.pooled(colours))
    for member, source in zip(members, _each(members, lambda m: calibrated(m.config, m.source, shared)), strict=True):
        member.source = source
    shares_centres = config.kmeans is not None and config.kmeans.shared
    if shares_centres:
        shared = _with_common_scale(members, shared)
    if config.meanshift and config.meanshift.range_radius == "auto":
        radii = _each(members, lambda member: _radius(member, shared))
        shared = replace(shared, range_radius=common_radius(radii) if any(radii) else None)
    if shares_centres and members:
        with start(members[0].source.open().effort) as executor:
            shared = _with_centres(members, shared, work, executor)
    return shared


def _each(members: list[_Member], step: Callable[[_Member], Found], work: Store | None = None) -> list[Found]:
    """The outcome of a step for each member. Those for which it fails are removed, unless `work` was damaged."""
    found, kept = [], []
    for member in members:
        try:
            found.append(retry(step, member))
            kept.append(member)
        except UserError as error:
            if isinstance(error, SetupError) or (
                work and isinstance(error, DamagedError) and is_within(location(error.path), work.path())
            ):
                raise
            log.warning("%s is left out of what the batch shares: %s", member.config.input.path, error)
    members[:] = kept
    return found


def _colours(member: _Member) -> Colours | None:
    return survey_colours(member.source.open()) if reference_colours(member.config, member.source) else None


def _radius(member: _Member, shared: Shared) -> float | None:
    image = member.source.open()
    scaling, meanshift = resolve_settings(member.config, image, shared.ranges)
    return automatic_radius(image, scaling) if meanshift and meanshift.range_radius == "auto" else None


def _with_common_scale(members: list[_Member], shared: Shared) -> Shared:
    """Centres mean the same in all inputs only if their features do. So one range spans all automatic ranges."""

    def look(member: _Member) -> tuple:
        image = member.source.open()
        scaling, info = resolve_settings(member.config, image, shared.ranges)[0], image.info
        kind = f"{info.channels} channels of {info.dtype} in {info.axes}, as {scaling.space} features"
        kind += f", named {', '.join(info.channel_names)}" if info.channel_names else ""
        is_unknown = scaling.is_wide(image) or (scaling.space == "scaled" and not scaling.ranges)
        return kind, survey_ranges(image) if is_unknown else scaling.ranges, math.prod(info.shape)

    if not (found := _each(members, look)):
        return shared
    kinds, ranges, pixels = zip(*found, strict=True)
    for member, kind in zip(members, kinds, strict=True):
        if kind != kinds[0]:
            raise SetupError(
                f"kmeans.shared needs inputs of one kind, but {members[0].config.input.path} has {kinds[0]}, and "
                f"{member.config.input.path} has {kind}"
            )
    if sum(pixels) > MAX_SHARED_PIXELS:
        raise SetupError(
            f"the batch has {sum(pixels):,} pixels, past the limit of {MAX_SHARED_PIXELS:,} for kmeans.shared"
        )
    return replace(shared, ranges=spanning(ranges) if ranges[0] else None, pixels=sum(pixels))


def _with_centres(members: list[_Member], shared: Shared, work: Store, executor: Executor) -> Shared:
    """The work is kept in pieces as a run's is, so it resumes, and what turns out to be damaged is done again."""
    hardware = executor.hardware(members[0].config.compute.device)
    reach = Reach(executor)
    copies: dict[str, Url] = {}

    def runner_in(name: str, source: FileSource | None, plan: Plan) -> StageRunner:
        runner = StageRunner.alone(
            reach, source, plan.setup.info, work.at(name), plan.chunks.box_shape, hardware.device.kind
        )
        runner.memory = reduction_budget(hardware)
        runner.copies = copies
        return runner

    def gather(member: _Member, shared: Shared, step: str) -> tuple[Plan, Any]:
        output = member.config.output
        config = member.config.model_copy(update={"output": output.model_copy(update={"filtered": False})})
        plan = make_plan(config, member.source.open(), hardware, shared)
        name = f"{location(output.path).name}-{'x'.join(map(str, plan.chunks.box_shape))}"
        runner = runner_in(name, member.source.sharing(work.path(f"{name}/.scratch")), plan)
        return plan, run_steps(runner, needed_for(plan.steps, [step]))[step]

    def sample(member: _Member) -> CellSample:
        return gather(member, shared, kmeans.SAMPLE)[1].thinned(max(_SAMPLE // len(members), _LEAST_SAMPLE))

    def attempt() -> Shared:
        work.create()
        needed = [(member.config, Inputs.of(member.config, member.source.open())) for member in members]
        copies.update(reach.prepare(needed, work.afresh()))
        config, scaled = members[0].config.kmeans, shared
        if config and config.over in THINGS and (samples := _each(members, sample, work)):
            scaled = replace(shared, markers=MarkerScale.of(samples))
        if not (gathered := _each(members, partial(gather, shared=scaled, step="points"), work)):
            return shared
        plans, points = zip(*gathered, strict=True)
        if other := next((at for at, each in enumerate(points) if each.fixed != points[0].fixed), None):
            raise SetupError(
                f"kmeans.shared needs one features.range, but {members[0].config.input.path} and "
                f"{members[other].config.input.path} inherit different ones from regions_from or svm.model"
            )
        paths = hashlib.sha256(repr([member.config.output.path for member in members]).encode()).hexdigest()[:16]
        centres = kmeans.fit_shared(runner_in(paths, None, plans[0]), points, kmeans.clustering_of(plans[0].setup))
        return replace(scaled, centres=centres)

    return with_repairs(attempt, [work])
