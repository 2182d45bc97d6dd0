"""Instances: the things to count. The config names their *kind*, which is a file here.

A kind's `steps(setup, sizes)` gives the step `instances`, after any steps that it needs. That step makes the label set,
and leaves out what is not within `sizes`.
"""

from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

from pipeline.base.errors import UserError
from pipeline.base.redaction import logger_for
from pipeline.config.instances import InstancesConfig
from pipeline.labels import LabelSet
from pipeline.labels.things import SizeLimit, Sizes
from pipeline.sources.info import ImageInfo
from pipeline.sources.placement.units import to_ground, to_pixels
from pipeline.tasks import Setup, Step

log = logger_for(__name__)


def steps(setup: Setup) -> list[Step]:
    """Give the steps of the kind of instances that the config names."""
    config = setup.config.instances
    assert config is not None
    *before, last = import_module(f"{__name__}.{config.kind}").steps(setup, _sizes(config, setup.info))
    return [*before, replace(last, run=partial(_warn_if_none, step=last, config=config))]


def _sizes(config: InstancesConfig, image: ImageInfo) -> Sizes:
    """Convert `min_size` and `max_size` to the image's pixels."""

    def limit(key: str, value: int | str) -> SizeLimit:
        return SizeLimit(round(to_pixels(f"instances.{key}", value, image, image.axes)), to_ground(value, image))

    least = limit("min_size", config.min_size)
    most = None if config.max_size is None else limit("max_size", config.max_size)
    if most and most.pixels < least.pixels:
        raise UserError(f"instances.max_size is {config.max_size}, which is under min_size, {config.min_size}")
    return Sizes(least, most)


def _warn_if_none(*arguments: Any, step: Step, config: InstancesConfig) -> LabelSet:
    found: LabelSet = step.run(*arguments)
    if not found.count:
        limits = "instances.min_size" if config.max_size is None else "instances.min_size and max_size"
        log.warning("there are no instances: check instances.%s and %s", config.kind, limits)
    return found
