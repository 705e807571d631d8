import contextlib
import os
import pty
import subprocess

import pytest

from workbench.measure.cluster import is_launched

pytestmark = pytest.mark.quick


@contextlib.contextmanager
def task(with_terminal):
    ours, theirs = pty.openpty()
    command = [
        "setsid",
        *(["--ctty"] if with_terminal else []),
        "sh",
        "-c",
        "echo $$; exec sleep 60",
    ]
    with subprocess.Popen(command, stdin=theirs, stdout=subprocess.PIPE, text=True) as process:
        yield process.stdout.readline().strip()
        process.kill()
    os.close(ours)
    os.close(theirs)


def test_an_interactive_slurm_shell_is_no_cluster_but_a_step_started_from_it_is(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    assert is_launched()
    monkeypatch.setenv("SLURM_PTY_PORT", "40123")
    assert not is_launched()
    for with_terminal in (True, False):
        with task(with_terminal) as pid:
            monkeypatch.setenv("SLURM_TASK_PID", pid)
            assert is_launched() != with_terminal
