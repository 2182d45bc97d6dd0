"""Run a config: one image, or a batch of them on one cluster."""

import os
import sys
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from pipeline.base.errors import UserError
from pipeline.cluster.start import Start
from pipeline.config import Config, load_config
from pipeline.config.load import ConfigLike
from pipeline.results.batch import Batch
from pipeline.results.result import Result
from pipeline.results.resume import Inputs
from pipeline.runs.members import configs_of, is_batch
from pipeline.runs.one import check_performance_report, cluster_for, run_one
from pipeline.sources.arrays import Array, client_of, is_dask, path_or_array
from pipeline.store.guard import Guard
from pipeline.store.urls import Location, location

if TYPE_CHECKING:
    from distributed import Client

_File = str | os.PathLike[str] | None  # of the config


def run(
    config: ConfigLike,
    overwrite: bool = False,
    shard: tuple[int, int] | None = None,
    *,
    image: Any = None,
    client: "Client | None" = None,
) -> Result | Batch:
    """Run the stages that a config asks for, and write their result to its `output.path`.

    A complete result of the same config is checked and returned, and an interrupted one is resumed.

    Parameters
    ----------
    config : str, path or dict
        A YAML file, or its content. docs/configuration.md lists the keys.
    overwrite : bool
        Delete the files of the run that the output folder holds, and start again.
    shard : (int, int), optional
        For `(i, n)`, take every n-th input of a batch, from number i.
    image : array, optional
        A NumPy, Dask, Zarr or xarray array in place of `input.path`. An xarray brings its axes, channel names,
        coordinates, CRS and nodata. Each block of a Dask array is computed once. docs/python.md has the rules.
    client : distributed.Client, optional
        Your cluster, in place of the one that the config describes. It is left open. With an `image` it defaults to
        the Client that holds the array, or else to the current one.

    Returns
    -------
    result : Result
        Its layers and tables are read only as they are indexed. If `input.path` is a glob or a list, it is instead an
        object whose dicts `results` and `failures` have each input's `Result` or error message, by the input's stem.

    Raises
    ------
    UserError
        If the config, the input or the device needs a change.

    Examples
    --------
    >>> import pipeline
    >>> result = pipeline.run({"input": {"path": "sample:stack"}, "kmeans": {"clusters": 2}, "output": {"path": "two"}})
    >>> result.clusters.shape
    (48, 192, 192)
    >>> int(result.clusters[0, 0, 0])  # the dark background is cluster 1
    1
    """
    file = config if isinstance(config, str | os.PathLike) else None
    path, array = (None, None) if image is None else path_or_array(image)
    loaded = load_config(config, [("input.path", path)] if path else [])
    if client is None and image is not None:
        client = client_of(array) or _current_client(loaded)
    loaded, start = (loaded, None) if client is None else _on_client(loaded, client, array)
    if array is None:
        return run_loaded(loaded, overwrite, shard, file, start)
    return _run_on_array(loaded, overwrite, shard, file, start or partial(cluster_for, loaded), array)


def _current_client(config: Config) -> "Client | None":
    """Find the Client that `compute` would use, unless the config chooses a cluster."""
    if "distributed" not in sys.modules or "kind" in config.cluster.model_fields_set:
        return None
    with suppress(ValueError):
        return sys.modules["distributed"].Client.current()
    return None


def _on_client(config: Config, client: "Client", image: Any) -> tuple[Config, Start]:
    """Give the config of a run on the caller's cluster, and what gives that run its executor."""
    from distributed import Client

    from pipeline.cluster.scheduler import connect

    if not isinstance(client, Client):
        raise UserError(f"client should be a distributed.Client, not a {type(client).__name__}")
    if client.status != "running" or client.asynchronous:
        raise UserError("client should be open, and not asynchronous")
    address = client.scheduler.address
    if (owner := client_of(image)) and owner.scheduler.address != address:
        raise UserError("the image is persisted on another cluster than that of client")
    cluster = config.cluster.model_copy(update={"kind": "external", "address": address})
    return config.model_copy(update={"cluster": cluster}), lambda _: connect(config.compute, cluster, None, client)


def _run_on_array(
    config: Config, overwrite: bool, shard: tuple[int, int] | None, file: _File, start: Start, image: Any
) -> Result | Batch:
    """Copy an array and run on the copy. A cluster of other machines also computes the blocks of a Dask array."""
    from pipeline.api.arrays import callers_gpu, to_host_from
    from pipeline.runs.array import check_before_copying, copied, for_workers

    array = for_workers(Array.of(image, config.input.axes))
    is_batch(config, shard)  # it refuses a shard of one image
    check_performance_report(config, Guard(_protected(file) | Inputs.named_by(config).local))
    pixels = check_before_copying(config, array, overwrite).effort
    with ExitStack() as stack:
        executor: Any = None
        if is_dask(array.pixels) and config.cluster.kind != "local":
            executor = stack.enter_context(start(pixels))
        with callers_gpu(image, config.compute.device) as gpu:
            config = stack.enter_context(copied(config, array, executor, partial(to_host_from, gpu)))
        return run_loaded(config, overwrite, shard, file, (lambda _: nullcontext(executor)) if executor else start)


def _protected(file: _File) -> dict[str, list[Location]]:
    return {"config": [location(file)]} if file else {}


def run_loaded(
    config: Config, overwrite: bool, shard: tuple[int, int] | None, file: _File, start: Start | None = None
) -> Result | Batch:
    """As `run`, for a config that has been read from `file`, which the run must not replace.

    `start` takes the place of the cluster that the config asks for.
    """
    protected = _protected(file)
    start = start or partial(cluster_for, config)
    if not is_batch(config, shard):
        return run_one(config, overwrite, Guard(protected), start=start)

    from pipeline.report.batch import batch_page, card_of
    from pipeline.runs.batch import BatchRun

    configs, everyone = configs_of(config, shard), configs_of(config, None)
    for member in everyone:
        for key, paths in Inputs.named_by(member).local.items():
            protected.setdefault(key, []).extend(paths)
    guard = Guard(protected)
    check_performance_report(config, guard)
    batch = Batch(config.output.path, guard, bool(config.zones), card_of, batch_page)
    BatchRun(configs, batch, overwrite, partial(run_one, guard=guard), start).run(config, everyone)
    return batch
