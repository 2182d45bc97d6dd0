"""Steps, and how they run.

A run is a list of *steps*. Each names the steps that it needs, and starts on a thread of its own once those are done.
A step runs *stages* of *tasks* through its `StageRunner`. A task reads the source and scratch itself and leaves a piece
in scratch, so it is safe to run twice, and no pixel passes through the scheduler.
"""

import hashlib
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, as_completed
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

import numpy as np

from pipeline.algorithms.features import Range
from pipeline.algorithms.markers import MarkerScale
from pipeline.base.branches import Branches
from pipeline.base.errors import DamagedError, RunError
from pipeline.base.redaction import logger_for
from pipeline.base.retry import retry
from pipeline.config import Config
from pipeline.results.layers import Layer
from pipeline.sources.channels.correction import Colours
from pipeline.sources.image import Image
from pipeline.sources.info import ImageInfo
from pipeline.sources.survey.scaling import Scaling
from pipeline.store import Store
from pipeline.store.urls import Location, is_within, location
from pipeline.tasks.runner import StageRunner
from pipeline.tasks.sizing import Cost

log = logger_for(__name__)

Value = TypeVar("Value")


@dataclass(frozen=True)
class Step:
    """One step of a run. `run` is called with a `StageRunner`, and then with the outcome of each step in `needs`."""

    name: str
    run: Callable[..., Any]
    needs: tuple[str, ...] = ()
    makes: Layer | None = None  # a label set, which is then its outcome; or a layer that it paints
    adds_to: str | None = None  # a label set; its outcome is then some `Columns` for that set's table
    writes: str | None = None  # any other file or folder of the result
    is_check: bool = False  # it may refuse the config, so all steps that it does not need wait for it
    cost: Cost = Cost()  # noqa: RUF009 - it is frozen


def run_steps(runner: StageRunner, steps: Sequence[Step]) -> dict[str, Any]:
    """Run some steps, and return their outcomes by name. Where tasks compete, those of an earlier step go first."""
    runner.gains_columns = {step.adds_to for step in steps if step.adds_to}
    ended = {step.name: Future[tuple[StageRunner, Any]]() for step in steps}
    checks = [step.name for step in needed_for(steps, (step.name for step in steps if step.is_check))]

    def run(step: Step) -> None:
        try:
            for name in () if step.name in checks else checks:
                ended[name].result()
            needed = [ended[name].result() for name in step.needs]
            own = runner.for_step(step.name, [each for each, _ in needed])
            ended[step.name].set_result((own, step.run(own, *(outcome for _, outcome in needed))))
        except BaseException as error:
            ended[step.name].set_exception(error)

    with Branches() as branches:
        for place, step in enumerate(steps):
            branches.start(partial(run, step), behind=place)
        for each in as_completed(ended.values()):
            each.result()  # the first error stops the other steps
    runner.context = runner.for_step("", [each.result()[0] for each in ended.values()]).context  # for later tasks
    return {name: each.result()[1] for name, each in ended.items()}


def needed_for(steps: Sequence[Step], wanted: Iterable[str]) -> list[Step]:
    """Select the wanted steps, and all that they need."""
    names = set(wanted)
    needs = {name for step in steps if step.name in names for name in step.needs}
    return [step for step in steps if step.name in names] if needs <= names else needed_for(steps, names | needs)


def with_repairs(
    one_pass: Callable[[], Value], stores: Sequence[Store], forget: Callable[[Location], str | None] = lambda _: None
) -> Value:
    """Go through some steps, and again whenever a file in one of their stores turns out to be missing or damaged.

    `forget` is told of the file, and names its stage. A stage may fail in a row as often as the store has waits, and
    in as many such streaks.
    """
    failed: list[str | None] = []
    waits = stores[0].repair_waits
    while True:
        try:
            return retry(one_pass)
        except (DamagedError, FileNotFoundError) as error:
            named = error.path if isinstance(error, DamagedError) else error.filename2 or error.filename
            path = location(named or "")
            if not any(is_within(path, store.path()) for store in stores):
                raise
            failed.append(forget(path))
            streaks = [len(list(streak)) for stage, streak in groupby(failed) if stage == failed[-1]]
            if max(len(streaks), streaks[-1]) > len(waits):
                raise RunError(
                    f"{DamagedError(path, 'missing or damaged')} each time that it is written. Check the storage, and "
                    "that every worker sees output.path and compute.scratch; then run the same command again"
                ) from error
            log.warning("%s; doing that work again", error)
            time.sleep(waits[min(sum(streaks), len(waits)) - 1])


@dataclass(frozen=True)
class SharedCentres:
    """The outcome of one k-means over a batch."""

    steps: tuple[tuple[int, ...], ...]  # each centre, in the integer features
    moves: int  # the passes that moved a centre
    last_move: int  # how far the last of them did, in steps


@dataclass(frozen=True)
class Shared:
    """The values that take the place of an image's own statistics. Each is None where the image's own apply."""

    colours: Colours | None = None  # that a correction starts from
    reference: Colours | None = None  # that it leads to, where no model says so
    ranges: tuple[Range, ...] | None = None  # in place of the automatic range
    range_radius: float | None = None
    pixels: int | None = None  # of all images that k-means runs over
    centres: SharedCentres | None = None
    markers: MarkerScale | None = field(default=None, repr=False)  # the scale of k-means over cells or instances

    @property
    def digest(self) -> str | None:
        """A text that changes with any of the values. None if nothing is shared."""
        text = f"{self!r}{self.markers or ''}"  # results store it, so it names no field that they lack
        return None if self == NOTHING_SHARED else hashlib.sha256(text.encode()).hexdigest()[:16]


NOTHING_SHARED = Shared()


@dataclass(frozen=True)
class Setup:
    """One image with its config, once all is resolved that several methods need."""

    config: Config  # its `meanshift` is that of the regions, wherever they come from, with no `auto` radius left
    image: Image
    info: ImageInfo  # the image's, with the measured channels
    scaling: Scaling
    shared: Shared = NOTHING_SHARED


def spanning(ranges: Sequence[Sequence[Range]]) -> tuple[Range, ...]:
    """Find for each channel the range that spans those of several images."""
    lows, highs = np.moveaxis(np.array(ranges), -1, 0)
    return tuple(zip(lows.min(axis=0).tolist(), highs.max(axis=0).tolist(), strict=True))
