"""A run in words: for the log, and for `--dry-run`, which writes no file and submits no job."""

import math
from collections.abc import Iterator

import numpy as np
from dask.utils import parse_bytes

from pipeline.algorithms.meanshift import SUBPIXELS
from pipeline.backends import get_backend
from pipeline.base.device import Device, Hardware
from pipeline.base.geometry import Grid
from pipeline.base.redaction import logger_for, without_secrets
from pipeline.cluster.queues import make_job
from pipeline.cluster.resources import plan_workers
from pipeline.cluster.start import LARGE, is_host_bound, pixels_for_workers
from pipeline.config import Config
from pipeline.results.omezarr import SHARDS
from pipeline.runs.members import configs_of, for_one_image, is_batch
from pipeline.runs.plan import Plan, as_it_runs, make_plan
from pipeline.sources import FileSource
from pipeline.sources.image import Image
from pipeline.store.client import at_once
from pipeline.store.urls import Url, in_bucket, url_of

log = logger_for(__name__)

# Bytes, as measured on dense H&E tissue. Other images have fewer, larger regions.
_PIXELS_PER_REGION = 4.4  # times min_size
_PIXELS_PER_NUCLEUS = 800
_PIXELS_PER_PATCH = 125  # of `instances.of`, which also finds specks
_LABEL_BYTES = 0.36  # for each pixel, pyramid included
_RUN_BYTES = 0.3
_CHANNEL_BYTES = 28  # of an instance's sums; its shape takes as much as three channels
_NARROWED_SHARE = 0.5  # of a region's sums, in scratch
_TABLE_SHARE = 0.7
_GRAPH_SHARE = 0.2

# Requests to a bucket, as counted.
_OPENING_REQUESTS = 4  # for each file and process
_JOINED_BYTES = 2**22  # of the input in one request
_FOLDER_REQUESTS = 50  # to claim, commit and clean up
_LAYER_REQUESTS = 8
_SHARD_REQUESTS = 18  # with its pyramid, and its share of the table
_STAGES_REQUESTS = 20  # of the stages that make a layer, whatever its size
_PIECE_REQUESTS = 4  # to leave a chunk's piece
_SHARED_PIECE_REQUESTS = 5  # for other workers to read it


def _by(plan: Plan, sides: tuple[float, ...]) -> str:
    return " x ".join(f"{side:.10g}" for side in sides[-plan.setup.info.ndim :])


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
    chunks = plan.chunks
    lines = [f"chunks: {len(chunks):,} of {_by(plan, chunks.box_shape)} pixels, for {_by(plan, chunks.shape)}"]
    if plan.costs.region_spec is not None:
        meanshift = plan.costs.region_spec.meanshift
        radii = {
            axis: radius / SUBPIXELS
            for axis, radius in list(zip("zyx", meanshift.radii, strict=True))[-meanshift.axes :]
        }
        lines.append("radii: " + ", ".join(f"{axis} {radius:g}" for axis, radius in radii.items()) + " pixels")
        if thin := [axis for axis, radius in radii.items() if radius <= 1]:
            log.warning(
                "the radius along %s is 1 pixel or less, so the filter does not smooth along it", " and ".join(thin)
            )
        if meanshift.axes == 3 and plan.setup.info.pixel_size is None:
            log.warning(
                "the voxel size is unknown, so radii do not follow it: set input.pixel_size if voxels are not cubes"
            )
    return lines


def describe_costs(plan: Plan, hardware: Hardware, filtered: bool) -> list[str]:
    """Lines on the halo, and estimates of memory and storage."""
    costs, device = plan.costs, hardware.device
    memory = f"{_size(costs.worker_bytes(plan.chunks.box_shape, hardware))} for each worker"
    if device.memory is not None:
        memory += f", and {_size(device.streams * costs.device_bytes(plan.chunks.box_shape))} on its GPU"
    scratch, output = _storage_bytes(plan, filtered)
    return [
        f"halo: {_by(plan, costs.filter_halo)} pixels, widened where a chunk needs it",
        f"memory: about {memory}",
        f"reduction: of that, up to {_size(costs.reduction_bytes(hardware))} while regions are merged and numbered",
        f"scratch: about {_size(scratch)}",
        f"output: about {_size(output)}",
    ]


def _storage_bytes(plan: Plan, filtered: bool) -> tuple[float, float]:
    """Estimate the bytes of scratch, and of the result."""
    config, image = plan.config, plan.setup.info
    pixels = math.prod(image.shape)
    picture = filtered * pixels * image.channels * np.dtype(image.dtype).itemsize
    region_sums = instance_sums = 0.0
    if spec := plan.costs.region_spec:
        region_sums = 8 * spec.layout.width * pixels / max(_PIXELS_PER_REGION * spec.meanshift.min_size, 1)
    if config.instances:
        count = pixels / (_PIXELS_PER_PATCH if config.instances.kind == "of" else _PIXELS_PER_NUCLEUS)
        instance_sums = count * _CHANNEL_BYTES * (3 + image.channels + len(image.measured))
        if config.cells:  # their compartments take twice as much again
            instance_sums *= 3
    layers = max(sum(layer.is_label_set for layer in plan.layers), 1)
    both = _GRAPH_SHARE * region_sums * bool(config.objects) + picture
    scratch = _RUN_BYTES * pixels * layers + _NARROWED_SHARE * region_sums + instance_sums
    output = _LABEL_BYTES * pixels * layers + _TABLE_SHARE * (region_sums + instance_sums)
    return scratch + both, output + both


def describe_requests(plan: Plan, image: Image, hardware: Hardware) -> list[str]:
    """A line that estimates the requests to buckets, if the run makes any."""
    config = plan.config
    chunks = len(plan.chunks)
    sets = sum(layer.is_label_set for layer in plan.layers)
    urls = [url_of(file) for file in image.raster.files if in_bucket(file)]
    objects = [entry for entries in at_once(Url.entries, urls) for entry in entries]
    joined = hardware.workers * sum(entry.size for entry in objects) / _JOINED_BYTES
    count = _OPENING_REQUESTS * (1 + hardware.workers) * len(urls) + max(len(objects), joined) * len(plan.layers)
    shards = len(Grid(plan.chunks.shape, SHARDS[image.info.ndim])) * len(plan.layers)
    if in_bucket(config.output.path):
        count += _FOLDER_REQUESTS + _LAYER_REQUESTS * len(plan.layers) + _SHARD_REQUESTS * shards
    if in_bucket(config.compute.scratch or config.output.path):
        graphs = sum(step.cost.has_graph for step in plan.steps)
        others = bool(config.svm) + bool(config.zones)
        per_chunk = _PIECE_REQUESTS + _SHARED_PIECE_REQUESTS * (1 - 1 / hardware.workers)
        count += _STAGES_REQUESTS * (len(plan.layers) + graphs) + (sets + graphs + others) * chunks * per_chunk
    return [f"requests: about {float(f'{count:.2g}'):,.0f} to object storage"] if count else []


def describe_run(config: Config, shard: tuple[int, int] | None = None) -> Iterator[str]:
    """Lines that give each input's plan and costs, and the job script if the run would submit jobs."""
    configs = configs_of(config, shard) if is_batch(config, shard) else [config]
    for member in map(for_one_image, configs):
        staged, source = as_it_runs(member, FileSource.of(member))
        image = source.open()
        hardware = _hardware(config, image.effort * len(configs))
        plan = make_plan(staged, image, hardware)
        yield f"input: {without_secrets(member.input.path)}"
        yield f"result: {member.output.path}"
        yield describe_device(hardware)
        yield from describe_grid(plan)
        yield from describe_costs(plan, hardware, config.output.filtered)
        yield from describe_requests(plan, image, hardware)
    if config.cluster.submits_jobs:
        yield f"jobs: {config.cluster.jobs} of\n{make_job(config.cluster, 'NODE_SPEC').job_script()}"


def _hardware(config: Config, pixels: int) -> Hardware:
    """The hardware to plan for: this machine's, or what the config requests for each job."""
    cluster = config.cluster
    if cluster.submits_jobs:
        choice, gpus = config.compute.device, 0 if config.compute.device == "cpu" else cluster.gpus
        per_job = max(gpus, 1) if config.compute.workers == "auto" else config.compute.workers
        threads = max(cluster.cores // per_job, 1) if config.compute.threads == "auto" else config.compute.threads
        device = Device("cpu", "the job's")
        if gpus:
            share = 16 * 10**9 // math.ceil(per_job / gpus)
            device = Device("opencl" if choice == "opencl" else "cuda", "a GPU (assumed to have 16 GB)", share, 2)
        return Hardware(device, threads, parse_bytes(cluster.memory) // per_job, cluster.jobs * per_job)
    pixels = pixels_for_workers(config, pixels)
    slots = plan_workers(config.compute, pixels >= LARGE, host_bound=is_host_bound(config, pixels))
    return slots[0].hardware(get_backend(config.compute.device).device)
