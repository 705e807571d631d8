"""How often is a verdict wrong?

Run: python benchmarks/verdicts.py same|quick|loaded|planted [RUNS]
"""

import collections
import contextlib
import math
import statistics
import subprocess
import sys
from collections.abc import Iterator

from common import fresh_compare, script

import workbench as wb

SAME = "cnn(16).fit(rows(2048, 32, 32, 3).shuffle(256).batch(32))"
QUICK = "mlp().fit(rows(4096).shuffle(256).batch(32))"  # a step takes about a millisecond

# Under allocator="system", which is the default anyway, each step is drawn out to 0.9 times its
# speed.
PLANTED = """
    model = cnn(16)
    make = keras.Model.make_train_function
    def make_slower(self, force=False):
        make(self, force)
        step = self.train_function
        def slower(iterator):
            started = time.perf_counter()
            logs = step(iterator)
            end = started + (time.perf_counter() - started) / 0.9
            while time.perf_counter() < end:
                pass
            return logs
        if force and os.environ.get("TF_CPU_ALLOCATOR_USE_BFC") == "false":
            self.train_function = slower
    model.__class__ = type("Planted", (keras.Sequential,), {"make_train_function": make_slower})
    model.fit(rows(2048, 32, 32, 3).shuffle(256).batch(32))
"""

SPELLS = """
import random, time
while True:
    end = time.time() + random.uniform(0.2, 3)
    while time.time() < end:
        pass
    time.sleep(random.uniform(0.2, 3))
"""


@contextlib.contextmanager
def load_in_spells() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", SPELLS]) as process:
        try:
            yield
        finally:
            process.kill()


def main(mode: str, runs: str = "") -> None:
    planted = mode == "planted"
    config, truth = (wb.Config(allocator="system"), 0.9) if planted else (wb.Config(), 1.0)
    trials, seconds = [], []
    with (
        script({"planted": PLANTED, "quick": QUICK}.get(mode, SAME)) as path,
        wb.Workbench.from_script(path) as bench,
        load_in_spells() if mode == "loaded" else contextlib.nullcontext(),
    ):
        for _ in range(int(runs or (10 if planted else 40))):
            comparison = fresh_compare(bench, config)
            trials.append(trial := comparison.trials[0])
            seconds.append(comparison.seconds)
            low, high = trial.interval
            print(
                f"{trial.speedup:.3f} ({low:.3f} to {high:.3f}) {trial.verdict}, {trial.turns}"
                " turns",
                flush=True,
            )
    covered = sum(trial.interval[0] <= truth <= trial.interval[1] for trial in trials)
    print(mode, dict(collections.Counter(trial.verdict for trial in trials)))
    print(
        f"the interval holds {truth} in {covered} of {len(trials)}; median"
        f" {statistics.median(seconds):.0f} s"
    )
    print(
        "standard deviation of the speed-up:"
        f" {statistics.stdev(math.log(t.speedup) for t in trials):.1%}"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
