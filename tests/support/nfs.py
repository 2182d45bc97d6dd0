"""A stand-in for NFS with its default options, on which each machine remembers an absent name for a minute.

Each worker thread is a machine, and so is the command. Sleeping moves a clock instead of taking time. It cannot be
switched off again, so it belongs in a process of its own.
"""

import errno
import os
import sys
import threading
import time
from collections import defaultdict

MEMORY = 60


def install(root):
    absent, clock, stat, sleep = defaultdict(dict), [0.0], os.stat, time.sleep
    root = os.fspath(root) + os.sep

    def look_up(path, creating=False):
        path = os.fspath(path) if isinstance(path, str | os.PathLike) else ""
        if not (isinstance(path, str) and path.startswith(root)):
            return
        name = threading.current_thread().name
        known = absent["command" if name.startswith(("Main", "ThreadPool")) else name.rpartition("_")[2]]
        names = path[len(root) :].split(os.sep)
        for depth in range(1, len(names) + 1):
            step = root + os.sep.join(names[:depth])
            if creating and depth == len(names):
                known.pop(step, None)
                return
            if known.get(step, -1) > clock[0]:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
            if not os.access(step, os.F_OK):
                known[step] = clock[0] + MEMORY
                return

    def audit(event, arguments):
        if event == "open":
            look_up(arguments[0], creating=bool(arguments[2] & os.O_CREAT))
        elif event in ("os.listdir", "os.scandir", "os.remove", "os.rmdir"):
            look_up(arguments[0])
        elif event == "os.mkdir":
            look_up(arguments[0], creating=True)
        elif event == "os.rename":
            look_up(arguments[0])
            look_up(arguments[1], creating=True)

    def cached_stat(path, **options):
        look_up(path)
        return stat(path, **options)

    def pass_time(seconds):
        clock[0] += seconds
        sleep(min(seconds, 0.001))

    sys.addaudithook(audit)
    os.stat, time.sleep = cached_stat, pass_time
    return clock
