"""Try settings on a small crop, and draw the results side by side."""

import itertools
import json
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pipeline.api.batch import for_one_image
from pipeline.api.preview.crop import choose_crop
from pipeline.base.errors import UserError
from pipeline.base.geometry import Box
from pipeline.base.machine import allowed_cores
from pipeline.cluster.executor import ThreadExecutor
from pipeline.config import Config, load_config
from pipeline.config.base import expand
from pipeline.plan import make_plan
from pipeline.results.layers import CLUSTERS, REGIONS
from pipeline.results.legend import Category, legend
from pipeline.results.omezarr_reader import LayerReader
from pipeline.sources import FileSource
from pipeline.sources.image import Image
from pipeline.stages.runner import temporary_runner
from pipeline.stages.sequence import run_stages

MOST_PANELS = 64
_SWEEPABLE = ("meanshift", "kmeans", "features", "mask", "input.channels")

Sweep = tuple[str, Sequence[Any]]  # a dotted key and its values


@dataclass(frozen=True)
class Panel:
    """The labels that one choice of settings gives the crop."""

    settings: list[str]  # as KEY=VALUE
    count: str  # such as "12 regions"
    labels: np.ndarray  # (z, y, x)
    legend: dict[int, Category]  # of clusters; regions have none


@dataclass(frozen=True)
class Preview:
    """A crop of an image, and a panel for each choice of settings."""

    image: Image
    box: Box  # in the uncropped image
    panels: list[Panel]

    @property
    def roi(self) -> dict[str, list[int]]:
        """The crop as a value of `input.roi`."""
        return _roi(self.image, self.box)


def preview(config: Config, sweeps: Sequence[Sweep] = (), side: int | None = None) -> Preview:
    """Run a crop for every combination of the swept values. Of a batch, the first input is taken."""
    keys = [key for key, _ in sweeps]
    _check_sweeps(sweeps)
    data = {key: value for key, value in config.resolved().items() if key not in ("svm", "regions_from")}
    if not {"meanshift", "kmeans"} & {*data, *(key.partition(".")[0] for key in keys)}:
        raise UserError("preview shows mean shift or k-means, and the config has neither section")
    data["input"] |= {"path": expand(config.input.path)[0], "time": config.input.time_points(1)[0]}
    choices = [list(zip(keys, values, strict=True)) for values in itertools.product(*(v for _, v in sweeps))]
    clusters = any(key.startswith("kmeans") for key in keys) or load_config(data, choices[0]).meanshift is None
    if not clusters:
        data.pop("kmeans", None)
    image = FileSource.of(for_one_image(load_config(data, choices[0]))).open()
    box = choose_crop(image, side)
    fixed = [("input.roi", _roi(image, box)), ("output.filtered", False)]
    configs = [for_one_image(load_config(data, [*choice, *fixed])) for choice in choices]
    with ThreadPoolExecutor(allowed_cores()) as pool:
        return Preview(image, box, list(pool.map(partial(_panel, clusters), configs, choices)))


def _check_sweeps(sweeps: Sequence[Sweep]) -> None:
    for number, (key, values) in enumerate(sweeps):
        if not any(f"{key}.".startswith(f"{allowed}.") for allowed in _SWEEPABLE):
            raise UserError(f"--sweep takes the keys of {', '.join(_SWEEPABLE)}, such as meanshift.min_size, not {key}")
        if not isinstance(values, list | tuple) or not values:
            raise UserError(f"--sweep {key} needs a list of values in brackets, such as '{key}=[4,8]'")
        if key in dict(sweeps[:number]):
            raise UserError(f"--sweep names {key} twice")
    if (count := math.prod(len(values) for _, values in sweeps)) > MOST_PANELS:
        raise UserError(f"--sweep makes {count:,} panels, past the limit of {MOST_PANELS}")


def _roi(image: Image, box: Box) -> dict[str, list[int]]:
    spans = zip("zyx", box.start, box.stop, strict=True)
    return {axis: [start, stop] for axis, start, stop in spans if axis in image.info.axes}


def _panel(clusters: bool, config: Config, choice: list[tuple[str, Any]]) -> Panel:
    source, layer = FileSource.of(config, quiet=True), CLUSTERS if clusters else REGIONS
    plan = make_plan(config, source.open(), ThreadExecutor().hardware(config.compute.device))
    with temporary_runner(source, plan, config.compute.device) as runner:
        found = run_stages(runner, config)
        labels = LayerReader(layer.path(runner.context.folder)).read(Box.of(plan.image.shape))
    categories = legend(found, layer)
    count = len(categories) if clusters else found.regions
    settings = [f"{key}={json.dumps(value, separators=(',', ':'), ensure_ascii=False)}" for key, value in choice]
    return Panel(settings, f"{count:,} {layer.noun if count == 1 else layer.name}", labels, categories)
