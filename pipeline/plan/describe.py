"""A plan in words, for the log and for a dry run."""

import logging
import math

import numpy as np

from pipeline.algorithms.meanshift import SUBPIXELS
from pipeline.base.device import Hardware
from pipeline.plan import Plan

log = logging.getLogger(__name__)

# Bytes, as measured on dense H&E tissue. Other images have fewer, larger regions.
_PIXELS_PER_REGION = 4.4  # times min_size
_LABEL_BYTES = 0.36  # for each pixel, pyramid included
_RUN_BYTES = 0.3
_TABLE_SHARE = 0.7  # of a region's sums
_GRAPH_SHARE = 0.2


def _by(plan: Plan, sides: tuple[float, ...]) -> str:
    return " x ".join(f"{side:.10g}" for side in sides[-plan.image.ndim :])


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def describe_device(hardware: Hardware) -> str:
    """One line on what the run computes with."""
    device, threads = hardware.device, f"{hardware.threads} thread{'' if hardware.threads == 1 else 's'}"
    name = (
        "the CPU" if device.kind == "cpu" else f"{device.name} through {'CUDA' if device.kind == 'cuda' else 'OpenCL'}"
    )
    line = f"device: {name}, with {threads if hardware.workers == 1 else f'{hardware.workers} workers of {threads}'}"
    return f"{line}. No faster device is used, because {device.reason}" if device.reason else line


def describe_grid(plan: Plan) -> list[str]:
    """Lines on the chunks and the radii. It warns of radii that are likely not what the user means."""
    lines = [f"chunks: {len(plan.chunks):,} of {_by(plan, plan.chunk)} pixels, for {_by(plan, plan.image.shape)}"]
    if plan.region_spec is not None:
        meanshift = plan.region_spec.meanshift
        radii = {
            axis: radius / SUBPIXELS
            for axis, radius in list(zip("zyx", meanshift.radii, strict=True))[-meanshift.axes :]
        }
        lines.append("radii: " + ", ".join(f"{axis} {radius:g}" for axis, radius in radii.items()) + " pixels")
        if thin := [axis for axis, radius in radii.items() if radius <= 1]:
            log.warning(
                "the radius along %s is 1 pixel or less, so the filter does not smooth along it", " and ".join(thin)
            )
        if meanshift.axes == 3 and plan.image.pixel_size is None:
            log.warning(
                "the voxel size is unknown, so radii do not follow it: set input.pixel_size if voxels are not cubes"
            )
    return lines


def describe_costs(plan: Plan, hardware: Hardware, filtered: bool) -> list[str]:
    """Lines on the halo, and estimates of memory and storage."""
    costs, device, image = plan.costs, hardware.device, plan.image
    memory = f"{_size(costs.worker_bytes(plan.chunk, hardware))} for each worker"
    if device.memory is not None:
        memory += f", and {_size(device.streams * costs.device_bytes(plan.chunk))} on its GPU"
    pixels = math.prod(image.shape)
    picture = filtered * pixels * image.channels * np.dtype(image.dtype).itemsize
    sums = 0.0
    if plan.region_spec is not None:
        sums = (
            8
            * plan.region_spec.layout.width
            * pixels
            / max(_PIXELS_PER_REGION * plan.region_spec.meanshift.min_size, 1)
        )
    layers, graph = 1 + bool(plan.objects) + bool(plan.instances), _GRAPH_SHARE * sums * bool(plan.objects)
    return [
        f"halo: {_by(plan, costs.halo)} pixels, widened where a chunk needs it",
        f"memory: about {memory}",
        f"reduction: of that, up to {_size(costs.reduction_bytes(hardware))} while regions are merged and numbered",
        f"scratch: about {_size(_RUN_BYTES * pixels + sums + graph + picture)}",
        f"output: about {_size(_LABEL_BYTES * pixels * layers + _TABLE_SHARE * sums + graph + picture)}",
    ]
