"""Is `tune` as good as a whole grid, as Optuna's TPE, and better than the usual recipes?

Run: python benchmarks/tuning.py [WORKLOAD ...]. Each workload takes about eight minutes.
"""

import contextlib
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import optuna
from common import IMAGES, PlainFit, fresh_compare

import workbench as wb
from workbench.measure import workers
from workbench.measure.candidate import Candidate
from workbench.measure.statistics import throughput
from workbench.protocol.calls import Burst
from workbench.runner.process import Limits

EXAMPLES, CASES = IMAGES[0].parent, Path(__file__).parents[1] / "tests" / "cases"
WORKLOADS = {name: (EXAMPLES / f"{name}.py", IMAGES[1]) for name in ("images", "text", "table")}
WORKLOADS |= {
    name: (CASES / f"{name}.py",) for name in ("waiting_reads", "tiny_steps", "frozen_augmentation")
}
FINALISTS = 3


def space(bench: wb.Workbench) -> dict[str, list[object]]:
    """96 settings. `None` is the code as written."""
    knobs = {
        "prefetch": [None, "auto"],
        "xla": [None, True],
        "steps_per_execution": [None, 8, 32],
        "threads": [None, 1],
        "allocator": [None, "pooled"],
        "cache": [None, True],
        "parallel_map": [None, "auto"],
    }
    session = bench._session
    wider = {"steps_per_execution": [None, 2, 4, 8, 32, 128], "prefetch": [None, 0, 8, "auto"]}
    knobs = {name: values for name, values in knobs.items() if name not in session.unavailable}
    if session.written.cache:
        del knobs["cache"]
    if len(knobs) == 7:
        del knobs["prefetch"]  # tf.data adds one by itself, so of the seven it changes the least
    for name, values in wider.items():
        if math.prod(map(len, knobs.values())) < 96:
            knobs[name] = values
    return knobs


def tpe(bench: wb.Workbench, knobs: dict[str, list[object]], seconds: float) -> wb.Config:
    """Spend all the time on the search. A trial is one worker and three turns, as in `tune`."""

    def speed(trial: optuna.Trial) -> float:
        config = wb.Config(
            **{name: trial.suggest_categorical(name, values) for name, values in knobs.items()}
        )
        candidate = Candidate(
            bench._session.folder, config, Limits(timeout=60), Burst(planning="brief")
        )
        candidate.run_alone(3)
        return 0.0 if candidate.failure else throughput(candidate.turns).value

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(
        direction="maximize", sampler=optuna.samplers.TPESampler(seed=0, n_startup_trials=5)
    )
    study.optimize(speed, timeout=seconds)
    return wb.Config(**study.best_params)


@contextlib.contextmanager
def patched(script: Path, diff: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder) / script.name
        copy.write_bytes(script.read_bytes())
        subprocess.run(["patch", "--silent", copy], input=diff, text=True, check=True)
        yield copy


def real_speedup(script: Path, args: list[str], diff: str) -> float:
    """Plain fits of whole epochs with and without the pasted code, in alternation."""
    with (
        patched(script, diff) as tuned,
        PlainFit(script, *args) as old,
        PlainFit(tuned, *args) as new,
    ):
        runs: list[list[tuple[float, float]]] = [[], []]
        deadline = time.monotonic() + 25
        while time.monotonic() < deadline or len(runs[0]) < 3:
            for run, fit in zip(runs, (old, new), strict=True):
                run.append(fit.epochs(1.0))
    before, after = (
        sum(epochs for epochs, _ in run) / sum(seconds for _, seconds in run) for run in runs
    )
    return after / before


def measure(name: str) -> dict[str, float]:
    script, *args = WORKLOADS[name]
    with wb.Workbench.from_script(script, args) as bench:
        knobs = space(bench)
        grid = bench.sweep(**knobs, effort=0.5)
        ranked = sorted(grid.trials, key=lambda trial: -(trial.speedup or 0))
        workers.warm.release()
        tuning = bench.tune(grid.seconds / 10, knobs=knobs)
        rival = tpe(bench, knobs, grid.seconds / 10)
        share = tuning.seconds / tuning.budget
        print(
            f"{name}: grid of {len(grid.trials)} in {grid.seconds:.0f} s; tune took {share:.2f} of"
            " its budget"
        )

        # The grid's fastest is also its luckiest, so its first few are measured again, beside the
        # others.
        winner, finalists = tuning.best.config, [trial.config for trial in ranked[:FINALISTS]]
        usual = {"prefetch": "auto", "parallel_map": "auto", "cache": True}
        recipes = [
            wb.Config(**usual),
            wb.Config(**usual, xla=True),
            wb.Config(**usual, xla=True, precision="bf16"),
        ]
        recipes.append(wb.Config(**usual, precision="bf16"))
        close = list(dict.fromkeys([winner, rival, *finalists]))
        speed = {
            trial.config: trial.speedup for trial in fresh_compare(bench, *close, effort=3).trials
        }
        others = fresh_compare(bench, winner, *recipes, effort=0.75).trials
        ratios = {
            "grid": speed[winner] / max(map(speed.get, finalists)),
            "TPE": speed[winner] / speed[rival],
        }
        for label, trial in zip(("recipe", "+XLA", "+XLA+bf16", "+bf16"), others[1:], strict=True):
            ratios[label] = others[0].speedup / trial.speedup
    if tuning.code:
        ratios["promised/real"] = tuning.best.speedup / real_speedup(script, args, tuning.code)
    print(
        f"  tune: {winner} {speed[winner]:.2f}×; TPE: {rival}; grid:"
        f" {max(finalists, key=speed.get)}"
    )
    print(
        "  tune over:",
        ", ".join(f"{label} {ratio:.2f}" for label, ratio in ratios.items()),
        flush=True,
    )
    return ratios


if __name__ == "__main__":
    results = [measure(name) for name in sys.argv[1:] or WORKLOADS]
    for label in results[0].keys() - {"promised/real"}:
        print(
            f"geometric mean over {label}:"
            f" {statistics.geometric_mean(ratios[label] for ratios in results):.2f}"
        )
