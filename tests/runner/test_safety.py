"""Nothing that a burst does can kill or block the kernel, and nothing outlives the kernel."""

import itertools
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

import workbench as wb
from tests import helpers
from workbench.measure import workers
from workbench.measure.crowding import IN_ALTERNATE_BURSTS
from workbench.runner import container, memory, scratch

# It misbehaves only with batches of 8.
MISBEHAVING = """
    import ctypes
    held = []
    def act(batch):
        while len(batch) == 8:
            {}
        return batch
    load = lambda a, b: (tf.ensure_shape(tf.numpy_function(act, [a], tf.float32), [None, 4]), b)
    small().fit(rows.batch(64).map(load))
"""
GROW = "held.append(np.ones(2_000_000))"


@pytest.mark.parametrize(
    ("deed", "options", "status", "words"),
    helpers.long_except(
        [
            ("ctypes.string_at(0)", {}, "failed", "Segmentation fault"),
            ("os.abort()", {}, "failed", "Abort"),
            ("time.sleep(1000)", {"timeout": 8}, "timeout", "within 8 s"),
            ("print('x' * 10_000)", {"timeout": 8}, "timeout", "within 8 s"),
            ("sys.exit(3)", {}, "failed", "SystemExit: 3"),
            ("os._exit(4)", {}, "failed", "status 4"),
            ("raise KeyError('<gone>')", {}, "failed", "KeyError: '<gone>'"),
            ("os.kill(os.getpid(), 9)", {}, "failed", "killed from outside"),
            (GROW, {"max_memory": "0.8 gb"}, "out_of_memory", "max_memory (800 MB)"),
        ],
        0,
        2,
        4,
        5,
        6,
        7,
        8,
    ),
)
def test_a_misbehaving_worker_is_a_row_and_the_next_burst_works(take, deed, options, status, words):
    bench = take(MISBEHAVING.format(deed))
    comparison = bench.compare(wb.Config(batch_size=8), effort=helpers.QUICK, **options)
    (trial,) = comparison.trials
    assert (trial.status, trial.throughput, comparison.baseline.status) == (status, None, "ok")
    assert words in trial.message
    assert IN_ALTERNATE_BURSTS not in comparison.warnings
    assert helpers.good_burst(bench, batch_size=32).throughput > 0


def test_a_flood_of_output_neither_fills_the_disk_nor_spoils_the_result(take):
    bench = take(MISBEHAVING.format("os.write(1, b'x' * 3_000_000); break"))
    assert bench.compare(wb.Config(batch_size=8), effort=helpers.QUICK).trials[0].status == "ok"
    assert all(log.stat().st_size < 200e6 for log in scratch.scratch_folder().rglob("log"))


def test_the_watchdog_acts_before_the_machine_is_full(take, monkeypatch):
    bench = take(MISBEHAVING.format(GROW))
    floor = memory.available() - 2_000_000_000
    monkeypatch.setattr(memory, "reserve", lambda: floor)
    (trial,) = bench.compare(wb.Config(batch_size=8), effort=helpers.QUICK).trials
    assert trial.status == "out_of_memory"
    assert "machine was running out of memory" in trial.message


def test_a_dead_server_takes_its_workers_along_and_restarts(plain):
    plain.compare(effort=helpers.QUICK)
    stopped, server = helpers.live_workers(), workers.launcher.pid
    os.kill(server, signal.SIGKILL)
    assert helpers.eventually(lambda: not helpers.alive(stopped))
    assert plain.compare(effort=helpers.QUICK).baseline.status == "ok"
    assert workers.launcher.pid != server


def test_files_are_their_owners_alone(plain):
    root = scratch.scratch_folder()
    of_other_tests = set(root.iterdir()) - {plain._session.folder}
    plain.compare(effort=helpers.QUICK)
    folders = set(root.iterdir()) - of_other_tests
    paths = [root, *folders, *(path for folder in folders for path in folder.rglob("*"))]
    assert len(paths) > 6
    # What lies within a private view has the modes of the user's own files.
    paths = [
        path
        for path in paths
        if not any(each.name.startswith(("view-", "files")) for each in path.parents)
    ]
    assert [path for path in paths if path.stat().st_mode & 0o077] == []


def test_the_next_start_clears_abandoned_files_and_no_others(tmp_path):
    def python(code):
        start = "from workbench.runner.scratch import scratch_folder as f; print(f(), flush=True); "
        environment = {**os.environ, "TMPDIR": str(tmp_path)}
        process = subprocess.Popen(
            [sys.executable, "-c", start + code], env=environment, stdin=-1, stdout=-1, text=True
        )
        return process, process.stdout.readline().strip()

    living, kept = python("input()")
    killed, _ = python("import os; os.kill(os.getpid(), 9)")
    killed.communicate()
    assert len(list(tmp_path.iterdir())) == 2
    python("pass")[0].communicate()
    assert [str(path) for path in tmp_path.iterdir()] == [kept]
    living.communicate("\n")


def test_a_busy_machine_and_another_kernel_produce_warnings(take):
    bench = take(
        MISBEHAVING.format("break").replace("return batch", "return time.sleep(0.05) or batch")
    )
    neighbour = (
        "import threading; from workbench.runner.quiet import sole_measurement as m\n"
        "with m(threading.Event(), print):\n print(flush=True)\n while True: pass"
    )
    others = [
        subprocess.Popen([sys.executable, "-c", neighbour], stdout=-1)
        for _ in container.allowed_cores()
    ]
    try:
        others[0].stdout.readline()
        with pytest.warns(RuntimeWarning, match="disturb"):
            comparison = bench.compare(effort=0.5)
    finally:
        for other in others:
            other.kill()
            other.communicate()
    assert [warning.split()[0] for warning in comparison.warnings] == ["Another", "Other"]
    assert "Warning: Another kernel" in str(comparison)


def test_an_interrupt_keeps_what_was_measured_and_a_kill_leaves_nothing(start_kernel, tmp_path):
    temporary = tmp_path / "tmp"
    temporary.mkdir()
    path = helpers.script(tmp_path, "small().fit(x, y)")
    with start_kernel(tmp_path, TMPDIR=str(temporary)) as kernel:
        kernel.run(f"import workbench as wb; bench = wb.Workbench.from_script({str(path)!r})")
        # Both workers are warm now.
        kernel.run("bench.compare(wb.Config(batch_size=256), effort=0.1)")
        threading.Timer(4, kernel.manager.interrupt_kernel).start()
        kernel.run("stopped = bench.compare(wb.Config(batch_size=256), effort=1000)")
        said = kernel.run(
            "t, = stopped.trials; print(t.status, t.throughput > 0, t.turns > 0,"
            " len(bench.results))"
        )
        assert said == "cancelled True True 2\n"

        kernel.run("bench.compare(effort=0.1); bench.panel()._controls.inputs['xla'].value = True")
        process = psutil.Process(kernel.pid)
        assert helpers.eventually(lambda: len(helpers.alive(process.children(recursive=True))) >= 3)
        family = process.children(recursive=True)
        assert "stopped" in [member.status() for member in family]
        process.kill()
        time.sleep(2)
        assert helpers.alive(family) == []
        assert list(temporary.glob("tf-workbench-scratch-*")) == []


def test_a_kill_counts_as_out_of_memory_if_the_system_has_counted_one(take, monkeypatch):
    bench = take(MISBEHAVING.format("os.kill(os.getpid(), 9)"))
    monkeypatch.setattr(memory, "kills_for_memory", itertools.count().__next__)
    estimate = bench.estimate(wb.Config(batch_size=8))
    assert (estimate.status, "for lack of memory" in estimate.message) == ("out_of_memory", True)
