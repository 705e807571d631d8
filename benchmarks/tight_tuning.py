"""Does `tune` hold up on a short job and on a busy machine?

Run: python benchmarks/tight_tuning.py short|busy [RUNS]
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from common import script

import workbench as wb

SHORT = """
    model = mlp()
    load = through(lambda x: time.sleep(0.003) or x.reshape(16))  # which takes no batch
    data = rows(2000).map(load).batch(32)
    began = time.perf_counter()
    model.fit(data, epochs=2, verbose=0)
    print(time.perf_counter() - began)
"""
LONG = "mlp().fit(rows(20_000).shuffle(1000).batch(32), epochs=50, verbose=0)"


def stopwatch(path: Path) -> float:
    return float(
        subprocess.run([sys.executable, path], capture_output=True, text=True, check=True).stdout
    )


def short_job() -> None:
    with script(SHORT) as path, wb.Workbench.from_script(path) as bench:
        tuning = bench.tune(60)
        before = stopwatch(path)
        for file, change in tuning.code.changes.items():
            Path(file).write_bytes(change.new)
        real = before / stopwatch(path)
    print(
        f"{tuning.best.config}: promised {tuning.best.job_speedup:.1f}, real {real:.1f}, in"
        f" {tuning.seconds:.0f} s"
    )


@contextlib.contextmanager
def every_core_busy() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(2 * (os.cpu_count() or 1)):
            process = stack.enter_context(
                subprocess.Popen([sys.executable, "-c", "while True: pass"])
            )
            stack.callback(process.kill)
        yield


def busy_machine() -> None:
    with script(LONG) as path, wb.Workbench.from_script(path) as bench, every_core_busy():
        tuning = bench.tune(40)
    winner = tuning.best and tuning.best.config
    print(
        f"{tuning.status}: {len(tuning.trials)} settings in {tuning.seconds:.0f} s, and the best is"
        f" {winner}"
    )


if __name__ == "__main__":
    for _ in range(int(sys.argv[2]) if sys.argv[2:] else 3):
        {"short": short_job, "busy": busy_machine}[sys.argv[1]]()
