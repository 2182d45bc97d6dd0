"""What `Executor.map` does with results and errors."""

import errno

import pytest

from pipeline.base.errors import RunError, UserError
from pipeline.cluster import start_cluster
from pipeline.config.compute import ClusterConfig, ComputeConfig


class DamagedError(RunError):
    def __init__(self, stage, *, index):
        super().__init__(f"{stage} {index} is damaged")
        self.stage, self.index = stage, index


def fail(_, kind):
    raise {
        "run": DamagedError("merge", index=3),
        "user": UserError("no such key"),
        "disk": OSError(errno.ENOSPC, "No space left", "/a/file"),
    }[kind]


def test_a_tasks_expected_error_is_raised_with_its_attributes_and_is_not_logged(capfd):
    with start_cluster(ComputeConfig(device="cpu", workers=2), ClusterConfig(dashboard=None), 1) as executor:
        with pytest.raises(DamagedError, match=r"^merge 3 is damaged$") as run:
            list(executor.map("stage", fail, None, ["run"]))
        with pytest.raises(UserError, match="no such key"):
            list(executor.map("stage", fail, None, ["user"]))
        with pytest.raises(OSError, match="No space") as disk:
            list(executor.map("stage", fail, None, ["disk"]))
    assert (run.value.stage, run.value.index) == ("merge", 3)
    assert (disk.value.errno, disk.value.filename) == (errno.ENOSPC, "/a/file")
    assert capfd.readouterr().err == ""
