"""The last stage: every file of the result is read again, compared with its checksum, and flushed to the disk."""

from pipeline.base.files import flush
from pipeline.results.manifest import Checksums, StoredFile
from pipeline.stages.runner import StageRunner, TaskContext

_TASK_BYTES = 2**26
_FILE_BYTES = 2**19  # what a file counts for besides its length


def check_outputs(runner: StageRunner, files: Checksums) -> None:
    """Raise `DamagedError` for a file that is not as its task wrote it. Workers do it, since their caches hold them."""
    shares: list[Checksums] = []
    room = 0
    for name, checksum in files.items():
        if room <= 0:
            shares.append({})
            room = _TASK_BYTES
        shares[-1][name] = checksum
        room -= int(checksum.partition(":")[0]) + _FILE_BYTES
    for _ in runner.each("check", _check, [list(share.items()) for share in shares]):
        pass


def _check(context: TaskContext, files: list[tuple[str, str]]) -> None:
    for name, checksum in files:
        flush(StoredFile(context.folder / name, checksum).checked(again=True))
