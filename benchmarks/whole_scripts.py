"""`timeline`, and the promise of `tune --apply`, against a stopwatch on the whole script.

Run: python benchmarks/whole_scripts.py [--budget SECONDS] [--tune SECONDS] [NAME or PATH ...].
A path is a script or notebook of your own, whose folder is copied. Each takes two or three minutes.
"""

import argparse
import contextlib
import io
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

from jobs import JOBS

import workbench as wb
from workbench.cli import applying
from workbench.measure import workers
from workbench.measure.script_time import seconds_to_import

SCRIPTS = Path(__file__).with_name("scripts")


def stopwatch(script: Path, args: list[str]) -> tuple[float, bytes]:
    """Return the seconds of a new Python that runs the script, and what it printed."""
    workers.warm.release()
    python = [sys.executable, "-m", "IPython"] if script.suffix == ".ipynb" else [sys.executable]
    with tempfile.TemporaryDirectory() as folder:  # what it writes must not shorten a later run
        shutil.copytree(".", folder, dirs_exist_ok=True)
        began = time.perf_counter()
        done = subprocess.run([*python, script, *args], capture_output=True, cwd=folder)
        seconds = time.perf_counter() - began
    assert not done.returncode, done.stderr[-3000:].decode()
    return seconds, done.stdout


def measure(script: Path, args: list[str], budget: float, tune_budget: float) -> Iterator[str]:
    with wb.Workbench.from_script(script, args) as bench:
        seconds_to_import.cache_clear()  # the machine's speed drifts
        timeline = bench.timeline(budget)
        original, printed = stopwatch(script, args)
        scaled = sum(part.scaled for part in timeline.parts) / timeline.total
        yield (
            f"stopwatch {original:.1f} s; timeline ÷ stopwatch {timeline.total / original:.2f},"
            f" {scaled:.0%} scaled, imports {timeline.parts[0].seconds:.1f} s, took"
            f" {timeline.seconds:.0f} s; {timeline.message} {timeline.left_out}"
        )
        yield f"findings: {[(each.kind, each.line) for each in timeline.findings]}"
        if not tune_budget:
            return
        notebook = applying.check_patchable(script, bench)
        tuning = bench.tune(tune_budget, callbacks=True)
        yield f"tune: {tuning.seconds:.0f} s; {tuning.best and tuning.best.config} {tuning.message}"
        yield f"notes: {tuning.notes} {tuning.warnings}"
        if not tuning.code:
            return
        with contextlib.redirect_stdout(io.StringIO()):
            applying.apply(tuning, notebook)
    patched, printed_after = stopwatch(script, args)
    gain = original / patched
    yield (
        f"patched {patched:.1f} s; gain {gain:.2f}×; promised ÷ real {tuning.speedup / gain:.2f}"
        f" ({tuning.script.total:.1f} s to {tuning.patched_script.total:.1f} s);"
        f" same output: {printed == printed_after}"
    )
    expert = SCRIPTS / "expert" / script.name
    if expert.exists():
        yield f"of the expert's speed: {stopwatch(expert, args)[0] / patched:.2f}"


def copy_here(name: str) -> tuple[Path, list[str]]:
    """Return the script in the working folder, and its arguments."""
    if name in JOBS:
        source, args = JOBS[name]
        Path("job.py").write_text(source)
        return Path("job.py"), args
    if Path(name).is_absolute():
        shutil.copytree(Path(name).parent, ".", dirs_exist_ok=True)
        return Path(Path(name).name), []
    return Path(shutil.copy(SCRIPTS / f"{name}.py", ".")), []


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*")
    parser.add_argument("--budget", type=float, default=20)
    parser.add_argument("--tune", type=float, default=40, help="0 leaves tune out")
    given = parser.parse_args()
    warnings.simplefilter("ignore", RuntimeWarning)
    for name in given.names or [*(path.stem for path in sorted(SCRIPTS.glob("*.py"))), *JOBS]:
        print(name, flush=True)
        located = str(Path(name).absolute()) if Path(name).is_file() else name
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            for line in measure(*copy_here(located), given.budget, given.tune):
                print(f"  {line}", flush=True)
