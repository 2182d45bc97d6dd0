import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline.base import lock
from pipeline.base.lock import Lock
from tests.support.runs import environment


def test_one_thread_at_a_time_holds_it(tmp_path):
    def count(_):
        with Lock(tmp_path):
            (tmp_path / "count").write_text((tmp_path / "count").read_text() + "x")

    (tmp_path / "count").touch()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(20)))
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("count", "x" * 20)]


def test_a_killed_process_holds_it_no_longer(tmp_path):
    script = "import pathlib, pipeline.base.lock as l; print(l.Lock(pathlib.Path()).acquire(), flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, env=environment(), **pipes) as holder:
        assert holder.stdout.readline() == b"True\n"
        assert not Lock(tmp_path).acquire()
        holder.kill()
    with Lock(tmp_path):
        assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("alive", [True, False])
def test_another_machine_holds_it_for_as_long_as_its_heart_beats(tmp_path, monkeypatch, alive):
    monkeypatch.setattr(lock, "HEARTBEAT", 0.01)
    monkeypatch.setattr(lock, "SILENCE", 60 if alive else 0.1)
    with monkeypatch.context() as patch:
        patch.setattr(lock, "_machine", lambda: "elsewhere")
        theirs = Lock(tmp_path)
    assert theirs.acquire()
    if not alive:
        theirs._released.set()
    ours = Lock(tmp_path)
    assert ours.acquire() != alive
    ours.release()
    theirs.release()
