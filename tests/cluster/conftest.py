import json
import os
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

FAKES = Path(__file__).parent / "fakes"


@pytest.fixture
def no_job(monkeypatch):
    """Removes the variables of a job that the tests themselves may run in."""
    for name in list(os.environ):
        if re.match("SLURM_(?!CONF)|PBS_|SGE_|LSB_|NSLOTS|NCPUS|.*_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL", name):
            monkeypatch.delenv(name)


@pytest.fixture
def nvml(monkeypatch, no_job):
    """A function that gives this process, and the nodes that it starts, the GPUs that fakes/pynvml.py describes."""
    from distributed import worker
    from distributed.diagnostics import nvml as monitor

    def install(gpus):
        fake = SimpleNamespace(**runpy.run_path(str(FAKES / "pynvml.py")))
        fake.__spec__ = object()
        monkeypatch.setenv("FAKE_NVML", json.dumps(gpus))
        monkeypatch.setenv("PYTHONPATH", str(FAKES), prepend=os.pathsep)
        monkeypatch.setitem(sys.modules, "pynvml", fake)
        monkeypatch.setattr(monitor, "pynvml", fake)
        monkeypatch.setattr(monitor, "NVML_STATE", monitor.NVMLState.UNINITIALIZED)
        for table in ("DEFAULT_METRICS", "DEFAULT_STARTUP_INFORMATION"):  # the monitor adds to them
            monkeypatch.setattr(worker, table, dict(getattr(worker, table)))

    return install
