"""Run a config: one image, or a batch of them on one cluster."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.api.batch import configs_of, is_batch
from pipeline.base.errors import SetupError, UserError
from pipeline.cluster import start_cluster
from pipeline.config import Config, load_config
from pipeline.config.load import ConfigLike
from pipeline.results.batch import Batch
from pipeline.results.folder import ResultFolder
from pipeline.results.result import Result
from pipeline.sources import FileSource, fingerprint

if TYPE_CHECKING:
    from pipeline.cluster.executor import Executor

log = logging.getLogger(__name__)


def run(config: ConfigLike, overwrite: bool = False, shard: tuple[int, int] | None = None) -> Result | Batch:
    """Run a config, given as a path or a dict, and return its `Result`, with lazy layers and a lazy table.

    A whole result in the output folder is returned as it is, and an interrupted one is resumed. `overwrite` starts
    again. A fault in the config, the input or the device raises `pipeline.UserError`.

    Where `input.path` is a glob or a list, it returns a `Batch`, which also names the inputs that failed. With
    `shard=(i, n)` it takes every n-th input, from the i-th.
    """
    config = load_config(config)
    start = partial(start_cluster, config.compute, config.cluster)
    if not is_batch(config, shard):
        return _run_one(config, overwrite, start)

    configs = configs_of(config, shard)
    batch = Batch(config.output.path)
    with ExitStack() as stack:
        executors: list[Executor] = []

        def shared(pixels: int) -> AbstractContextManager["Executor"]:
            """The cluster starts for the first input that needs it."""
            if not executors:
                executors.append(stack.enter_context(start(pixels * len(configs))))
            return nullcontext(executors[0])

        for number, member in enumerate(configs, 1):
            name, path = Path(member.output.path).name, str(member.input.path)
            log.info("input %d of %d: %s", number, len(configs), path)
            try:
                batch.add(name, path, _run_one(member, overwrite, shared))
            except SetupError:
                raise
            except UserError as error:
                log.warning("%s failed: %s", path, error)
                batch.add(name, path, error)
    return batch


def _run_one(config: Config, overwrite: bool, start: Callable[[int], AbstractContextManager["Executor"]]) -> Result:
    started = time.perf_counter()
    source = FileSource.of(config)
    pixels = math.prod(source.open().info.shape)
    others = {key: fingerprint(path) for key, path in config.inputs.items()}
    folder = ResultFolder(config, {"input.path": source.fingerprint, **others})
    with folder.claim(overwrite):
        if folder.complete and not overwrite:
            log.info("%s is already complete", folder.path)
        else:
            with start(pixels) as executor:
                from pipeline.api.image_run import run_image  # it brings numba, while the workers start

                run_image(config, source, folder, executor, started)
    return Result(folder.path)
