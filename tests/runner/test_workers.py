"""The runner alone, with a small entry point in the place of TensorFlow."""

import os

import psutil
import pytest

from tests import helpers
from workbench.runner import memory
from workbench.runner.launcher import Launcher
from workbench.runner.pool import WarmPool
from workbench.runner.process import Limits, Worker, WorkerLost

ENTRY = """
import itertools, threading, time
def count(channel, payload):
    ticks = []
    tick = lambda: [ticks.append(time.sleep(0.01)) for _ in itertools.count()]
    threading.Thread(target=tick, daemon=True).start()
    while True:
        print("noise")
        channel.pause(payload + str(len(ticks)).encode())
"""


@pytest.fixture(params=["fork", "spawn"])
def launcher(request, tmp_path):
    (tmp_path / "entry.py").write_text(ENTRY)
    launcher = Launcher(["entry"], {"PYTHONPATH": str(tmp_path)}, request.param)
    yield launcher
    family = psutil.Process(launcher.pid).children()
    launcher.stop()
    assert helpers.eventually(lambda: not helpers.alive(family))


def paused_worker(launcher):
    worker = Worker(launcher, "entry:count", b"")
    worker.receive(Limits())
    return worker


@pytest.mark.quick
def test_a_paused_worker_is_frozen_with_all_its_threads(launcher):
    worker = paused_worker(launcher)
    assert not helpers.eventually(lambda: not worker.is_paused(), seconds=1)
    worker.resume()
    assert int(worker.receive(Limits())) < 50  # a second awake would be 100 ticks
    worker.close()


@pytest.mark.quick
def test_nothing_that_was_sent_is_closed_before_it_has_arrived(tmp_path):
    """macOS would lose it.

    The spare is held in its imports here, so that the descriptors stay on their way.
    """
    gate = tmp_path / "gate"
    (tmp_path / "entry.py").write_text(
        f"{ENTRY}\nimport os\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.01)"
    )
    launcher = Launcher(["entry"], {"PYTHONPATH": str(tmp_path)}, "spawn")
    worker = Worker(launcher, "entry:count", b"")

    def holds_log(pid):
        return str(worker._log) in [file.path for file in psutil.Process(pid).open_files()]

    assert holds_log(os.getpid())
    worker.begin(Limits())
    assert (holds_log(os.getpid()), holds_log(launcher.pid)) == (False, True)
    gate.touch()
    worker.receive(Limits())
    assert helpers.eventually(lambda: not holds_log(launcher.pid))
    worker.close()
    launcher.stop()


def test_many_workers_leave_no_open_files(launcher):
    paused_worker(launcher).close()
    processes = [psutil.Process(os.getpid()), psutil.Process(launcher.pid)]
    before = [process.num_fds() for process in processes]
    for _ in range(20):
        paused_worker(launcher).close()
    assert helpers.eventually(
        lambda: all(p.num_fds() <= n for p, n in zip(processes, before, strict=True)), 5
    )


@pytest.mark.quick
def test_the_pool_keeps_to_its_count_and_its_memory_budget(launcher, monkeypatch):
    pool, started = WarmPool(most=2), [paused_worker(launcher) for _ in range(3)]
    for key, worker in enumerate(started):
        pool.keep(key, worker, f"value {key}")
    assert pool.take(0) is None
    assert pool.take(2) == (started[2], "value 2")
    monkeypatch.setattr(memory, "spare", lambda: 1000)
    pool.keep(2, started[2], "")
    assert [worker.is_paused() for worker in started] == [False] * 3


@pytest.mark.quick
def test_a_server_that_cannot_import_says_why():
    launcher = Launcher(["no_such_module"], {}, "fork")
    with pytest.raises(WorkerLost) as caught:
        Worker(launcher, "entry:count", b"").receive(Limits())
    assert caught.value.cause == "server"
    assert "no_such_module" in caught.value.output
    launcher.stop()
