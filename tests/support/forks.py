"""Many short-lived processes that do not each pay for their imports."""

import multiprocessing
import multiprocessing.forkserver
import os
import sys
from contextlib import contextmanager

import pytest


@contextmanager
def fork_server(module):
    """Gives a function that calls another in a new process with `module` imported, and returns its exit status."""

    def call(target, *arguments, **options):
        process = multiprocessing.get_context("forkserver").Process(target=target, args=arguments, kwargs=options)
        process.start()
        process.join()
        return process.exitcode

    multiprocessing.set_forkserver_preload([module])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
        multiprocessing.forkserver.ensure_running()
    try:
        yield call
    finally:
        multiprocessing.forkserver._forkserver._stop()
