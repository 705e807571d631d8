"""Estimates and gains on whole jobs, held against plain Python. Run: python benchmarks/whole_jobs.py PART [JOB ...]

PART is `estimate` (half a minute a job), `diagnose` (less) or `tune` (two to four minutes a job).
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from jobs import BY_HAND, JOBS

import workbench as wb
from workbench.measure import workers

BUDGET, RUNS = 60, 3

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
    done = subprocess.run([sys.executable, "-c", _TIMED, script, *args], capture_output=True, text=True)
    assert not done.returncode, done.stderr[-3000:]
    return float(done.stdout.split()[-1])


def estimate(name: str, bench: wb.Workbench, args: list[str]) -> str:
    before, found, after = plain("job.py", args), bench.estimate(callbacks=True), plain("job.py", args)
    assert found.total, found.message
    parts = ", ".join(f"{part} {seconds:.1f}" for part, seconds in found.parts.items())
    ratio = found.total / statistics.fmean([before, after])
    return f"{ratio:.2f} of plain fits of {before:.1f} and {after:.1f} s; took {found.seconds:.0f} s ({parts})"


def diagnose(name: str, bench: wb.Workbench, args: list[str]) -> str:
    found = bench.diagnose(callbacks=True)
    return f"{found.seconds:.0f} s: " + ", ".join(f"{f.kind} {f.fix or ''}".strip() for f in found.findings)


def tune(name: str, bench: wb.Workbench, args: list[str]) -> str:
    tuning = bench.tune(BUDGET, callbacks=True)
    if not tuning.code:
        return f"no change. {str(tuning).splitlines()[2]}"
    subprocess.run(["patch", "--silent", "-o", "patched.py", "job.py"], input=bytes(tuning.code), check=True)
    scripts, text = ["job.py", "patched.py"], Path("job.py").read_text()
    if name in BY_HAND:
        for old, new in BY_HAND[name]:
            assert old in text, old
            text = text.replace(old, new)
        Path("by_hand.py").write_text(text)
        scripts.append("by_hand.py")
    rounds = [[plain(script, args) for script in scripts] for _ in range(RUNS)]
    original, patched, *by_hand = map(statistics.median, zip(*rounds, strict=True))
    gain = original / patched
    against = f", {by_hand[0] / patched:.2f} of the speed by hand" if by_hand else ""
    promise = f"promised ÷ real {tuning.best.job_speedup / gain:.2f}"
    return f"{original:.1f} to {patched:.1f} s, {gain:.2f}×{against}; {promise}; {tuning.best.config}"


if __name__ == "__main__":
    part, *names = sys.argv[1:] or ["estimate"]
    for name in names or JOBS:
        source, args = JOBS[name]
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            Path("job.py").write_text(source)
            with wb.Workbench.from_script("job.py", args) as bench:
                print(f"{name:<24} {globals()[part](name, bench, args)}", flush=True)
