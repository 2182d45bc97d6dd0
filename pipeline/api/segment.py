"""Segment an array from Python, with no config and no result folder."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.api.array_kinds import like, to_host
from pipeline.base.device import DeviceChoice
from pipeline.base.errors import UserError
from pipeline.cluster.executor import ThreadExecutor
from pipeline.config import validate
from pipeline.config.compute import ComputeConfig
from pipeline.config.input import Selection
from pipeline.config.schema import FeaturesConfig, MeanShiftConfig
from pipeline.plan import Plan
from pipeline.plan.regions import make_region_spec
from pipeline.plan.sizing import Costs, choose_chunk
from pipeline.sources.image import Image
from pipeline.sources.raster import array_raster
from pipeline.sources.scaling import choose_scaling
from pipeline.stages.layers import label_dtype
from pipeline.stages.regions import find_regions, read_labels
from pipeline.stages.runner import TaskContext, temporary_runner


def segment(
    image: Any,
    spatial_radius: float | Sequence[float] = 7,
    range_radius: float = 6.5,
    min_size: int = 50,
    channel_axis: int | None = None,
    chunk: str | int | Sequence[int] = "auto",
    device: DeviceChoice = "auto",
) -> Any:
    """Label the regions of a 2-D or 3-D image by mean shift. The labels are those that `run` gives the same pixels.

    Parameters
    ----------
    image
        A NumPy, CuPy, Dask or Zarr array, which is read by window. Three channels of uint8 are taken as sRGB; other
        channels are scaled to 0..100 by their automatic range. Pixels that are not finite are masked.
    spatial_radius
        In pixels: one number, or one for each spatial axis. A higher value smooths over larger details.
    range_radius
        In feature units. A higher value merges colours that lie further apart.
    min_size
        In pixels. Smaller regions join their most similar neighbour.
    channel_axis
        The axis that holds channels, or None if there is none.
    chunk, device
        As `compute.chunk` and `compute.device` in a config. Neither changes the labels.

    Returns
    -------
    Labels from 1, in raster order of their first pixel and 0 where masked: a CuPy array for a CuPy image, else a NumPy
    array. Where the labels would not fit in memory, use `run`.
    """
    meanshift = validate(
        MeanShiftConfig, {"spatial_radius": spatial_radius, "range_radius": range_radius, "min_size": min_size}
    )
    compute = validate(ComputeConfig, {"chunk": chunk, "device": device})
    image = image if hasattr(image, "shape") else np.asarray(image)
    axes = _axes(len(image.shape), channel_axis)
    source = Image(array_raster("the image", image, axes, to_host), Selection())

    scaling = choose_scaling(source, FeaturesConfig())
    spec = make_region_spec(source.info, scaling, meanshift)
    cell = choose_chunk(compute.chunk, Costs(source.info, spec), source.tile, ThreadExecutor().hardware(compute.device))
    plan = Plan(source.info, scaling, spec, cell)
    with temporary_runner(source, plan, compute.device) as runner:
        labels = np.empty(plan.image.shape, label_dtype(find_regions(runner, table=False)))

        def paint(context: TaskContext, index: int) -> None:
            box = plan.chunks.box(index)
            labels[box.slices] = read_labels(context, box)(box)[0]

        for _ in runner.each("paint", paint, range(len(plan.chunks))):
            pass
    labels = labels.reshape([length for axis, length in zip(axes, image.shape, strict=True) if axis != "c"])
    return like(image, labels)


def _axes(ndim: int, channel_axis: int | None) -> str:
    spatial = ndim - (channel_axis is not None)
    if spatial not in (2, 3):
        raise UserError(f"the image has {spatial} spatial axes, not 2 or 3: check channel_axis")
    axes = list("zyx"[-spatial:])
    if channel_axis is not None:
        if not -ndim <= channel_axis < ndim:
            raise UserError(f"channel_axis is {channel_axis}, but the image has {ndim} axes")
        axes.insert(channel_axis % ndim, "c")
    return "".join(axes)
