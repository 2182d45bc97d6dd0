"""Idle threads help a task, within the worker's number of threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tifffile

import pipeline
from pipeline.backends.cpu import filter as cpu_filter
from pipeline.base.idle_threads import IdleThreads, parallel_for
from tests.support.images import patches

TIMEOUT = 60


def threads_used(run, items=40, together=1):
    """The threads that ran a loop. Its first `together` items wait until each has a thread of its own."""
    done, meeting = {}, threading.Barrier(together, timeout=TIMEOUT)

    def work(item):
        if item < together:
            meeting.wait()
        assert item not in done
        done[item] = threading.get_ident()

    run(parallel_for, work, range(items))
    assert sorted(done) == list(range(items))
    return set(done.values())


def test_outside_a_workers_task_the_caller_does_every_item():
    assert threads_used(lambda task, *arguments: task(*arguments)) == {threading.get_ident()}


@pytest.mark.parametrize("threads", [1, 4])
def test_a_lone_task_gets_every_thread_and_gives_them_back(threads):
    idle_threads = IdleThreads(threads)
    assert len(threads_used(idle_threads.run, together=threads)) == threads
    assert idle_threads.idle == threads


def test_a_loop_takes_no_more_helpers_than_it_asks_for():
    idle_threads = IdleThreads(8)
    assert len(threads_used(lambda *arguments: idle_threads.run(*arguments, 2), together=3)) == 3
    assert idle_threads.idle == 8


def test_a_thread_with_a_task_is_not_lent():
    idle_threads = IdleThreads(2)
    assert idle_threads.run(threads_used, idle_threads.run) == {threading.get_ident()}


def test_a_helper_stops_when_a_new_task_starts():
    idle_threads, both, started, over = (
        IdleThreads(2),
        threading.Barrier(3, timeout=TIMEOUT),
        threading.Event(),
        threading.Event(),
    )
    done = {}

    def work(item):
        if item < 2:
            both.wait()
            assert started.wait(TIMEOUT)
        done[item] = threading.get_ident()

    with ThreadPoolExecutor(2) as pool:
        looping = pool.submit(idle_threads.run, parallel_for, work, range(2000))
        both.wait()
        pool.submit(idle_threads.run, lambda: started.set() or over.wait(TIMEOUT))
        looping.result()
        over.set()
    assert list(done.values()).count(done[1]) == 1
    assert (len(done), idle_threads.idle) == (2000, 2)


def test_a_helpers_error_is_raised_in_the_task():
    idle_threads, both = IdleThreads(2), threading.Barrier(2, timeout=TIMEOUT)

    def work(item):
        both.wait()
        if item:
            raise MemoryError

    with pytest.raises(MemoryError):
        idle_threads.run(parallel_for, work, range(2))
    assert idle_threads.idle == 2


def test_a_run_filters_one_chunk_on_several_threads_with_the_same_labels(tmp_path, monkeypatch):
    tifffile.imwrite(tmp_path / "a.tif", patches(np.random.default_rng(0), (96, 70), 3))

    def labels(threads):
        meeting = threading.Barrier(threads, timeout=TIMEOUT)  # the image has three rows of blocks
        monkeypatch.setattr(
            cpu_filter, "parallel_for", lambda work, rows: parallel_for(lambda row: (meeting.wait(), work(row)), rows)
        )
        config = {
            "input": {"path": str(tmp_path / "a.tif")},
            "output": {"path": str(tmp_path / str(threads))},
            "meanshift": {},
            "compute": {"device": "cpu", "threads": threads},
            "cluster": {"dashboard": None},
        }
        return pipeline.run(config).regions[:]

    assert np.array_equal(labels(3), labels(1))
