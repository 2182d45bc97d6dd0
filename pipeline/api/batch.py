"""The inputs of a batch, each with a config and a result folder of its own."""

from pathlib import Path

from pipeline.base.errors import UserError
from pipeline.config import Config
from pipeline.config.base import expand, is_pattern, stem


def is_batch(config: Config, shard: tuple[int, int] | None) -> bool:
    """Whether a config names several inputs. `--shard` is refused if it does not."""
    path = config.input.path
    batch = not isinstance(path, str) or is_pattern(path)
    if shard is not None and not batch:
        raise UserError("--shard needs a batch: make input.path a glob or a list")
    return batch


def configs_of(config: Config, shard: tuple[int, int] | None) -> list[Config]:
    """A config for each input of this shard."""
    index, count = shard or (0, 1)
    if not 0 <= index < count:
        raise UserError(f"--shard {index}/{count} should be I/N, with I from 0 to N - 1")
    return [
        config.model_copy(
            update={
                "input": config.input.model_copy(update={"path": path}),
                "output": config.output.model_copy(update={"path": str(Path(config.output.path, stem(path)))}),
            }
        )
        for path in expand(config.input.path)[index::count]
    ]
