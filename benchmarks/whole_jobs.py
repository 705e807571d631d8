"""`diagnose`, `tune`, its patch and `estimate` on whole jobs, held against plain Python.

Run: python benchmarks/whole_jobs.py [JOB ...]. Each takes about three minutes.
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from jobs import BY_HAND, JOBS

import workbench as wb
from workbench.measure import workers
from workbench.questions.code.last_check import LastCheck

BUDGET = 60
PLAIN_SECONDS = 40  # rounds of an estimate and the plain scripts start for so long

# From the end of the script's first `compile`, since a patch puts work before `fit`.
_TIMED = """
import runpy, sys, time, keras
began, own = [], keras.Model.compile
def compile(*args, **kwargs):
    own(*args, **kwargs)
    began.append(time.perf_counter())
keras.Model.compile = compile
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
print("\\n", time.perf_counter() - began[0])
"""


def plain(script: str, args: list[str]) -> float:
    workers.warm.release()
    done = subprocess.run(
        [sys.executable, "-c", _TIMED, script, *args], capture_output=True, text=True
    )
    assert not done.returncode, done.stderr[-3000:]
    return float(done.stdout.split()[-1])


def scripts_of(name: str, tuning: wb.Tuning) -> list[str]:
    """The original, and if there is a patch, the patched script and the version by hand."""
    if not tuning.code:
        return ["job.py"]
    subprocess.run(
        ["patch", "--silent", "-o", "patched.py", "job.py"], input=bytes(tuning.code), check=True
    )
    text = Path("job.py").read_text()
    for old, new in BY_HAND.get(name, ()):
        assert old in text, old
        text = text.replace(old, new)
    Path("by_hand.py").write_text(text)
    return ["job.py", "patched.py", *(["by_hand.py"] if name in BY_HAND else [])]


@contextlib.contextmanager
def seconds_of_last_check() -> Iterator[list[float]]:
    """Collect the time of each check. Writing the code is not in it."""
    real, seconds = LastCheck.of, []

    def timed(*args: object) -> object:
        began = time.monotonic()
        outcome = real(*args)
        seconds.append(time.monotonic() - began)
        return outcome

    with mock.patch.object(LastCheck, "of", timed):
        yield seconds


def measure(name: str, bench: wb.Workbench, args: list[str]) -> Iterator[str]:
    found = bench.diagnose(callbacks=True)
    yield f"diagnose: {found.seconds:.0f} s; " + ", ".join(
        f"{f.kind} {f.fix or ''}".strip() for f in found.findings
    )
    with seconds_of_last_check() as checking:
        tuning = bench.tune(BUDGET, callbacks=True)
    yield (
        f"tune: {tuning.seconds:.0f} s; {tuning.best and tuning.best.config}; {tuning.message}"
        f" {tuning.warnings}"
    )
    dropped = [note for note in tuning.notes if "last check" in note]
    yield f"last check: {sum(checking):.0f} s; {dropped} {''.join(tuning.code.splitlines()[:1])}"

    scripts, estimates, rounds = scripts_of(name, tuning), [], []
    deadline = time.monotonic() + PLAIN_SECONDS
    while time.monotonic() < deadline:
        estimates.append(bench.estimate(callbacks=True))
        rounds.append([plain(script, args) for script in scripts])
    yield f"plain Python, {scripts}: {[[round(seconds, 1) for seconds in each] for each in rounds]}"
    original, *changed = map(statistics.fmean, zip(*rounds, strict=True))
    totals, longest = [each.total for each in estimates], max(each.seconds for each in estimates)
    yield f"estimate ÷ plain: {statistics.fmean(totals) / original:.2f}, in {longest:.0f} s at most"
    if changed:
        gain = original / changed[0]
        against = f"; {changed[1] / changed[0]:.2f} of the speed by hand" if changed[1:] else ""
        yield f"gain: {gain:.2f}×{against}"


if __name__ == "__main__":
    for name in sys.argv[1:] or JOBS:
        source, args = JOBS[name]
        print(name)
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            Path("job.py").write_text(source)
            with wb.Workbench.from_script("job.py", args) as bench:
                for line in measure(name, bench, args):
                    print(f"  {line}", flush=True)
