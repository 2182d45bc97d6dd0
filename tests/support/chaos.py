"""One attempt at a run, in a process of its own, while things go wrong around it.

A fork server imports this module once. Threads stand in for Dask, whose start would take most of the time.
"""

import errno
import itertools
import os
import pickle
import random
import shutil
import signal
import sys
import tempfile
import threading
from contextlib import nullcontext, suppress
from pathlib import Path

import cloudpickle
import numpy as np
from PIL import Image as Picture

import pipeline
from pipeline.cluster.executor import ThreadExecutor
from pipeline.labels import overlaps
from pipeline.methods import kmeans
from pipeline.methods.kmeans import lloyd
from pipeline.results import omezarr
from pipeline.runs import image as image_run
from pipeline.runs import one as run_module
from pipeline.store import client
from pipeline.store.urls import location
from pipeline.tasks import runner, sizing
from tests.support import nfs
from tests.support.images import patches
from tests.support.learning_runs import learning_config
from tests.support.runs import save
from tests.support.stripes import shape, write_shapes

SEGMENT = {"meanshift": {"spatial_radius": 2, "min_size": 6}}
STAINS = {"input": {"stains": "hdab"}, "measure": {"channels": ["dab"]}}
DAB = {"of": {"channel": "dab", "above": 0.2}, "min_size": 3}
JOBS = {
    "mean shift": ("a.tif", SEGMENT | {"output": {"filtered": True}}),
    "Zarr 2": ("a.png", SEGMENT | {"output": {"ome_zarr": "0.4"}}),
    "colours": ("a.tif", {"kmeans": {"clusters": 3, "max_iter": 4}}),
    "stack": ("stack.tif", SEGMENT | {"kmeans": {"clusters": 3, "max_iter": 3}}),
    "over regions": ("a.tif", SEGMENT | {"kmeans": {"clusters": 3, "over": "regions"}, "svm": {"over": "regions"}}),
    "over pixels": ("a.png", {"svm": {"scales": [2]}}),
    "reused": ("a.tif", {"regions_from": "mean shift", "svm": {"over": "regions"}}),
    "objects": ("a.tif", SEGMENT | {"objects": {"scale": 60}, "kmeans": {"clusters": 2, "over": "objects"}}),
    "new scale": ("a.tif", {"regions_from": "objects", "objects": {"scale": 200}}),
    "new graph": ("a.tif", {"regions_from": "mean shift", "objects": {"scale": 30}}),
    "instances": ("stack.tif", {"instances": {"of": {"above": 2000}, "diameter": 4, "min_size": 3}}),
    "zones": ("a.tif", STAINS | {"kmeans": {"clusters": 2, "max_iter": 2}, "instances": DAB, "zones": "zones.json"}),
    "remeasured": ("a.tif", STAINS | {"regions_from": "mean shift", "objects": {"scale": 30}}),
    "stains": ("a.png", SEGMENT | {"input": {"stains": "he", "channels": ["eosin"]}, "measure": {"channels": [0]}}),
}


def shrink():
    """Make small images take the road of large ones: many shards, passes, slabs, leaves and groups."""
    omezarr.SHARDS, omezarr.TOP_SIDE = {2: (1, 32, 32), 3: (16, 16, 16)}, 2
    sizing._MOST_SUMS, lloyd._RESIDENT, kmeans._LEAST_GROUP = 400, 0, 500
    overlaps.BLOCKS[2] = (1, 32, 32)
    image_run.reduction_budget = lambda _: 5000  # the hierarchy then starts in shards
    runner.reserve = lambda *_: nullcontext()  # a late task runs inside another, and would wait for it


def write_inputs(folder):
    rng = np.random.default_rng(0)
    image = patches(rng, (40, 50), 3)
    save(folder / "a.tif", image)
    Picture.fromarray(image).save(folder / "a.png")
    save(folder / "stack.tif", patches(rng, (6, 20, 20), 2, "u2", 0, 4000))
    save(folder / "marks.tif", np.uint8(1) + (image[..., :1] > 128))
    write_shapes(folder / "zones.json", [shape("a", 3, 2, 40, 30), shape("b", 20, 10, 30, 30)])


def config_of(job, inputs, output, seed=0, **compute):
    """Another `seed` gives another result."""
    name, sections = JOBS[job]
    config = learning_config(inputs / name, output, compute={"chunk": 16, **compute}, **sections)
    if "svm" in config:
        config["svm"] = config["svm"] | {"annotations": str(inputs / "marks.tif"), "samples": 40 - 30 * seed}
    for key in {"regions_from", "zones"} & set(config):
        config[key] = str(inputs / config[key])
    for section, key in (
        ("meanshift", "min_size"),
        ("kmeans", "clusters"),
        ("objects", "scale"),
        ("instances", "min_size"),
    ):
        if section in config:
            config[section] = config[section] | {key: config[section][key] + 5 * seed}
    return config


def damage(rng, folders):
    """Spoil one file or folder of an unfinished run, as a crash, a purge or a careless copy would."""
    found = [Path(at, name) for folder in folders for at, _, names in os.walk(folder) for name in names]
    files = sorted(path for path in found if path.suffix != ".holder")
    with suppress(OSError):  # the run moves on meanwhile
        if not files:
            return
        path, how = rng.choice(files), rng.choice(["delete", "empty", "cut", "zero", "flip", "swap", "folder"])
        data = bytearray(path.read_bytes() or b"\0")
        at = rng.randrange(len(data))
        if how == "delete":
            path.unlink()
        elif how == "folder":
            shutil.rmtree(path.parent if path.parent not in folders else path)
        else:
            data[at:] = {"cut": b"", "zero": bytes(9) + data[at + 9 :]}.get(how, data[at:])
            if how == "flip":
                data[at] ^= 1 << rng.randrange(8)
            path.write_bytes({"empty": b"", "swap": rng.choice(files).read_bytes()}.get(how, data))


class Recording(ThreadExecutor):
    """It keeps some of its tasks in a file, from which a later process runs them again: those are its late writers."""

    def __init__(self, rng, late):
        super().__init__(2)
        self.rng, self.late = rng, late

    def map(self, stage, task, context, items):
        if self.late and len(items):
            with self.late.open("ab") as file:
                pickle.dump(cloudpickle.dumps((task, context, self.rng.choice(items))), file)
        return super().map(stage, task, context, items)


def late_tasks(path):
    tasks = []
    with suppress(OSError, EOFError, pickle.UnpicklingError), path.open("rb") as file:
        while True:
            tasks.append(pickle.load(file))
    return tasks


def run_late(pickled):
    task, context, item = pickle.loads(pickled)
    with suppress(Exception):  # nobody waits for it
        task(context, item)


def attempt(config, overwrite=False, seed=None, kill_at=None, late=None):
    """Run a config. With a seed, files are damaged, I/O fails, late tasks write and absent names are remembered."""
    rng, folder = random.Random(seed), Path(config["output"]["path"])
    tasks = late_tasks(late) if late else []
    shrink()
    run_module.start_cluster = lambda *_: nullcontext(Recording(rng, late))
    folders = [folder / ".seamfree", *map(Path, filter(None, [config["compute"].get("scratch")]))]
    count, replace, check, checked = itertools.count(), os.replace, image_run.check_outputs, threading.Event()
    busy, failures = threading.Lock(), iter(range(3))
    begun = threading.Event()  # a run that is killed before it records its overwrite has left the other run in place
    if not overwrite:
        begun.set()

    def replacing(source, target):
        if begun.is_set() and next(count) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        if busy.acquire(blocking=False):
            try:
                luck = rng.random()
                if luck < 0.01 and not checked.is_set():  # later damage is that of a finished result
                    damage(rng, folders)
                elif luck < 0.05 and tasks and "decoded" not in Path(target).parts:  # it would wait for our lock
                    run_late(rng.choice(tasks))
                elif luck < 0.07 and next(failures, None) is not None:
                    raise OSError(rng.choice([errno.EIO, errno.ESTALE, errno.ETIMEDOUT]), "passing")
            finally:
                busy.release()
        replace(source, target)
        if Path(target).name == "started.json":
            begun.set()

    def checking(*arguments):
        with busy:
            checked.set()
        check(*arguments)

    if seed is not None:
        os.replace, image_run.check_outputs = replacing, checking
        nfs.install(folder.parent)
    pipeline.run(config, overwrite)
    os.replace = replace
    for task in rng.sample(late_tasks(late), 3) if late else ():
        run_late(task)
    sys.exit(0)


def damage_object(rng, folder):
    """Spoil or delete one object of an unfinished run."""
    if keys := [entry.key for entry in folder.bucket.below(folder.key) if not entry.key.endswith(".holder")]:
        key = rng.choice(keys)
        with suppress(FileNotFoundError):  # the run moves on meanwhile
            data = folder.bucket.get(key)[0]
            at = rng.randrange(len(data) + 1)
            others = [None, b"", data[:at], data[:at] + b"?" + data[at + 1 :], folder.bucket.get(rng.choice(keys))[0]]
            other = rng.choice(others)
            folder.bucket.delete([key]) if other is None else folder.bucket.put(key, other)


def attempt_in_bucket(config, variables, seed, overwrite=False, kill_at=None, late=None):
    """Run a config whose output is in a bucket, while objects are damaged and late tasks write."""
    os.environ.update(variables)
    rng, state = random.Random(seed), location(config["output"]["path"]) / ".seamfree"
    tasks = late_tasks(late)
    shrink()
    client._FIRST_WAIT = 0.001
    run_module.start_cluster = lambda *_: nullcontext(Recording(rng, late))
    count, send, check, checked = itertools.count(), client.Bucket._send, image_run.check_outputs, threading.Event()
    busy = threading.Lock()
    begun = threading.Event()
    if not overwrite:
        begun.set()

    def sending(self, action, key, *arguments, **options):
        if action in ("write", "delete") and busy.acquire(blocking=False):
            try:
                if begun.is_set() and next(count) == kill_at:
                    os.kill(os.getpid(), signal.SIGKILL)
                luck = rng.random()
                if luck < 0.01 and not checked.is_set():
                    damage_object(rng, state)
                elif luck < 0.04 and tasks:
                    run_late(rng.choice(tasks))
            finally:
                busy.release()
        answer = send(self, action, key, *arguments, **options)
        if action == "write" and key.endswith("started.json"):
            begun.set()
        return answer

    def checking(*arguments):
        with busy:
            checked.set()
        check(*arguments)

    client.Bucket._send, image_run.check_outputs = sending, checking
    pipeline.run(config, overwrite)
    client.Bucket._send = send
    for task in rng.sample(late_tasks(late), 3):
        run_late(task)
    sys.exit(0)


def warm_up():
    """Load all compiled code, so that no attempt has to."""
    with tempfile.TemporaryDirectory() as name:
        write_inputs(Path(name))
        for job in JOBS:
            with suppress(SystemExit):
                attempt(config_of(job, Path(name), Path(name, job)))
