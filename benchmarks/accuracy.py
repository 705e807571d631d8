"""Burst throughput over that of a long plain `model.fit`.

Run: python benchmarks/accuracy.py [NAME ...]

The two alternate about every second, because the machine drifts by more than the 5% that is asked.
"""

import statistics
import sys

from common import PlainFit, fresh_compare, script

import workbench as wb

ROUNDS, FIT_SECONDS = 10, 1.0

# name -> (examples in an epoch, script)
WORKLOADS = {
    "compute-bound": (2048, "cnn().fit(rows(2048, 32, 32, 3).batch(32).prefetch(2))"),
    "tiny-steps": (32768, "mlp().fit(rows(32768).batch(16))"),
    "reads-5ms": (3200, "mlp().fit(rows(3200).batch(8).map(slow(0.005)).prefetch(2))"),
    "reads-50ms": (400, "mlp().fit(rows(400).batch(8).map(slow(0.05)).prefetch(2))"),
    "reads-300ms": (96, "mlp().fit(rows(96).batch(8).map(slow(0.3)).prefetch(2))"),
    "deep-prefetch": (800, "mlp().fit(rows(800).batch(8).map(slow(0.02)).prefetch(64))"),
    "whole-shuffle": (
        2048,
        "mlp().fit(rows(2048).map(slow(0.001)).shuffle(2048).batch(4).prefetch(2))",
    ),
    "half-second-steps": (640, "cnn(224).fit(rows(640, 32, 32, 3).batch(128))"),
    "fused-32": (65536, "mlp(steps_per_execution=32).fit(rows(65536).batch(16))"),
    "short-last-batch": (1300, "cnn().fit(rows(1300, 32, 32, 3).batch(256))"),
    "short-fused-epochs": (2048, "mlp(steps_per_execution=32).fit(rows(2048).batch(32).cache())"),
    "small-dataset": (100, "mlp().fit(rows(100).batch(32))"),
    "cached": (4096, "mlp().fit(rows(4096).map(slow(0.001)).cache().shuffle(4096).batch(4))"),
}


def ratio(examples: int, body: str) -> tuple[float, float]:
    bursts, fits = [], []
    with script(body) as path, wb.Workbench.from_script(path) as bench, PlainFit(path) as plain:
        for round_ in range(ROUNDS):
            bursts.append(
                (bench.compare() if round_ % 3 else fresh_compare(bench)).baseline.throughput
            )
            epochs, seconds = plain.epochs(FIT_SECONDS)
            fits.append(epochs * examples / seconds)
    return statistics.harmonic_mean(bursts), statistics.harmonic_mean(fits)


if __name__ == "__main__":
    for name in sys.argv[1:] or WORKLOADS:
        burst, fit = ratio(*WORKLOADS[name])
        print(
            f"{name:<18} burst {burst:>9,.1f}  fit {fit:>9,.1f}  ratio {burst / fit:.3f}",
            flush=True,
        )
