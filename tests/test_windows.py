"""Native Windows, emulated by taking away what its Python lacks."""

import subprocess
import sys

from tests import helpers

PROGRAM = """
import os, signal, socket, sys
# These choose their own code for Windows as they are imported, and need its real modules for that.
import asyncio, click, IPython.display, ipywidgets, matplotlib.figure, multiprocessing.connection
import pandas, psutil, pynvml, click.testing, jinja2, scipy.special

for module in ("fcntl", "resource", "termios", "pty", "pwd", "grp"):
    sys.modules[module] = None
for name in "fork killpg setpgid getuid geteuid getegid O_DIRECTORY O_NOFOLLOW O_PATH".split():
    vars(os).pop(name, None)
for name in ("SIGKILL", "SIGSTOP", "SIGCONT", "SIGCHLD", "SIGHUP"):
    delattr(signal, name)
del socket.send_fds, socket.recv_fds

def sync_if_writable(descriptor, real=os.fsync):
    os.write(descriptor, b"")
    real(descriptor)

os.fsync = sync_if_writable
sys.platform = "win32"
import workbench as wb
from workbench.cli import main
sys.platform = "linux"

results = wb.load(sys.argv[1])
results.save("copy.json")
results.report("report.html")
wb.replay(sys.argv[1])
sys.platform = "win32"
for words in (["report", "copy.json", "-o", "report.md"], ["estimate", sys.argv[1]], ["lab"]):
    ended = click.testing.CliRunner().invoke(main, words)
    print(ended.exit_code, ended.output.strip())
"""


def test_results_open_and_measuring_names_wsl2(tmp_path):
    command = [sys.executable, "-c", PROGRAM, helpers.ROOT / "tests" / "results" / "version-1.json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    report, *refusals = done.stdout.splitlines()[-3:]
    assert report == "0 Wrote report.md"
    for refusal in refusals:
        assert refusal.startswith("2 Error: On Windows, tf-workbench measures only within WSL2")
    assert (tmp_path / "report.html").stat().st_size > 10_000
