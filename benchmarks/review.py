"""`review --apply` against a stopwatch, and against the separate commands.

Run: python benchmarks/review.py [--separate] [--keep FOLDER] [NAME ...]. Each job takes one to
three minutes, and twice that with `--separate`. `--keep` collects each job's report.
"""

import argparse
import contextlib
import io
import re
import statistics
import tempfile
import warnings
from pathlib import Path

from jobs import JOBS
from whole_scripts import SCRIPTS, copy_here, stopwatch

import workbench as wb
from workbench.cli import applying
from workbench.measure.script_time import seconds_to_import

ROUNDS = 3  # in which the two patched versions take turns


def apply(found: wb.Review | wb.Tuning) -> None:
    if found.code:
        with contextlib.redirect_stdout(io.StringIO()):
            applying.apply(found)


def by_review(name: str, keep: Path | None) -> tuple[Path, list[str]]:
    script, args = copy_here(name)
    with wb.Workbench.from_script(script, args) as bench:
        seconds_to_import.cache_clear()  # the machine's speed drifts
        review = bench.review()
        if keep:
            bench.report(keep / f"{name}.html")
    original, _ = stopwatch(script, args)
    apply(review)
    patched = stopwatch(script, args)[0] if review.code else original
    before = review.seconds_before or 0
    print(re.split(r"\n\n(?:# |--- )", str(review))[0])
    print(
        f"RESULT {name}: took {review.seconds:.0f} s; stopwatch {original:.1f} s to"
        f" {patched:.1f} s, {original / patched:.2f}×; said ÷ stopwatch: before"
        f" {before / original:.2f}, after {(review.seconds_after or before) / patched:.2f}",
        flush=True,
    )
    return script, args


def by_separate_commands(name: str) -> None:
    """Take `diagnose`'s patch of a slow line if it has one, and then `tune --apply`."""
    script, args = copy_here(name)
    has_edit = False
    with wb.Workbench.from_script(script, args) as bench:
        lines = [each for each in bench.diagnose().findings if each.kind == "slow_python"]
        for finding in [each for each in lines if each.is_checked][:1]:
            script.write_bytes(*(change.new for change in finding.change.changes.values()))
            has_edit = True
        tuning = None if has_edit else bench.tune()
    if tuning is None:
        with wb.Workbench.from_script(script, args) as bench:
            tuning = bench.tune()
    print(f"The separate commands: {tuning.best and tuning.best.config}")
    apply(tuning)


def share_of_their_gain(script: Path, args: list[str], ours: str, theirs: str) -> str:
    if Path(ours, script).read_bytes() == Path(theirs, script).read_bytes():
        return "the same script"
    seconds: dict[str, list[float]] = {ours: [], theirs: []}
    for folder in [theirs, ours] * ROUNDS:
        with contextlib.chdir(folder):
            seconds[folder].append(stopwatch(script, args)[0])
    by_us, by_them = map(statistics.median, seconds.values())
    return f"{by_them / by_us:.2f} of their gain ({by_us:.1f} s against {by_them:.1f} s)"


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*")
    parser.add_argument("--separate", action="store_true")
    parser.add_argument("--keep", type=lambda text: Path(text).absolute())
    given = parser.parse_args()
    warnings.simplefilter("ignore", RuntimeWarning)
    for name in given.names or [*(path.stem for path in sorted(SCRIPTS.glob("*.py"))), *JOBS]:
        with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
            with contextlib.chdir(ours):
                script, args = by_review(name, given.keep)
            if given.separate:
                with contextlib.chdir(theirs):
                    by_separate_commands(name)
                share = share_of_their_gain(script, args, ours, theirs)
                print(f"SEPARATE {name}: {share}", flush=True)
