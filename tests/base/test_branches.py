"""Branches."""

import threading
import time

import pytest

from pipeline.base.branches import Branches, current_branch, stop_if_asked


def wait_for_tasks(ended):
    try:
        while True:
            stop_if_asked()
            time.sleep(0.001)
    finally:
        ended.set()


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_block_that_fails_stops_its_branches_and_theirs(error):
    ended = threading.Event()

    def nested():
        with Branches() as inner:
            inner.start(lambda: wait_for_tasks(ended))

    with pytest.raises(error), Branches() as branches:
        branches.start(nested)
        raise error
    assert ended.wait(30)
    stop_if_asked()


def test_a_branch_gives_its_outcome_and_ranks_behind_its_parent():
    def nested():
        with Branches() as inner:
            return inner.start(current_branch).result()

    with Branches() as branches:
        found, failed = branches.start(nested, 4, "slide"), branches.start(lambda: 1 / 0)
    assert (found.result().priority, found.result().name, current_branch().priority) == (-5, "slide", 0)
    assert isinstance(failed.exception(), ZeroDivisionError)
