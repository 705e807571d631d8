"""Loops and Keras 2.

It holds a burst against the user's own training, and `tune`'s patch against a step wrapped by hand.

Run: python benchmarks/loops.py [NAME ...]. Both sides alternate about every second, since the
machine drifts.
"""

import contextlib
import statistics
import subprocess
import sys
from pathlib import Path

from common import PlainFit, fresh_compare, script

import workbench as wb

ROUNDS, SECONDS, BUDGET = 10, 1.0, 60
_STEP = """
optimizer, loss_fn = keras.optimizers.Adam(), keras.losses.SparseCategoricalCrossentropy()
{}def train_step(x, y):
    with tf.GradientTape() as tape:
        loss = loss_fn(y, model(x, training=True))
    gradients = tape.gradient(loss, model.trainable_weights)
    optimizer.apply_gradients(zip(gradients, model.trainable_weights))
    return loss
for epoch in range(30):
    for x, y in train:
        loss = train_step(x, y)
    print("epoch", flush=True)
"""
_UNTUNED = "\noptions = tf.data.Options()\noptions.autotune.enabled = False\n"
_SMALL = "model, train = mlp(), rows(3200).batch(32)"
_KERAS_2 = """
import tf_keras
from tf_keras import layers
model = tf_keras.Sequential([{}, layers.Dense(4, "softmax")])
model.compile("adam", "sparse_categorical_crossentropy")
model.fit({})
"""
_CONVOLUTIONS = "layers.Conv2D(32, 3), layers.Conv2D(32, 3), layers.GlobalAveragePooling2D()"
# name -> (examples in an epoch, script)
WORKLOADS = {
    "eager-loop": (3200, _SMALL + _STEP.format("")),
    "graph-loop": (
        32768,
        "model, train = mlp(), rows(32768).batch(32)" + _STEP.format("@tf.function\n"),
    ),
    "cnn-loop": (
        2048,
        "model, train = cnn(), rows(2048, 32, 32, 3).batch(32)" + _STEP.format("@tf.function\n"),
    ),
    "keras-2-small": (32768, _KERAS_2.format('layers.Dense(64, "relu")', "rows(32768).batch(32)")),
    "keras-2-cnn": (2048, _KERAS_2.format(_CONVOLUTIONS, "rows(2048, 32, 32, 3).batch(32)")),
}
# At an epoch's end, tf.data at times waits for the next tick of its autotuner. No burst can see
# that.
WORKLOADS |= {
    f"{name}-untuned": (
        examples,
        _UNTUNED + body.replace(".batch(32)", ".batch(32).with_options(options)"),
    )
    for name, (examples, body) in WORKLOADS.items()
}


def burst_over_own(examples: int, body: str) -> float:
    bursts, own = [], []
    with script(body) as path, wb.Workbench.from_script(path) as bench, PlainFit(path) as plain:
        for round_ in range(ROUNDS):
            bursts.append(
                (bench.compare() if round_ % 3 else fresh_compare(bench)).baseline.throughput
            )
            epochs, seconds = plain.epochs(SECONDS)
            own.append(epochs * examples / seconds)
    return statistics.harmonic_mean(bursts) / statistics.harmonic_mean(own)


def seconds_of(path: Path) -> float:
    """From the script's first optimizer to its end."""
    timed = path.read_text().replace("\noptimizer,", "\nbegan = time.perf_counter()\noptimizer,", 1)
    (copy := path.with_name("timed.py")).write_text(
        timed + "\nprint(time.perf_counter() - began)\n"
    )
    return float(
        subprocess.run([sys.executable, copy], capture_output=True, check=True).stdout.split()[-1]
    )


def patch_over_by_hand() -> str:
    with (
        script(WORKLOADS["eager-loop"][1]) as path,
        script(_SMALL + _STEP.format("@tf.function\n")) as by_hand,
    ):
        with wb.Workbench.from_script(path) as bench:
            tuning = bench.tune(BUDGET)
        with contextlib.chdir(path.parent):
            subprocess.run(
                ["patch", "--silent", "-o", "patched.py", path],
                input=bytes(tuning.code),
                check=True,
            )
        original = seconds_of(path)
        rounds = [
            [seconds_of(each) for each in (path.with_name("patched.py"), by_hand)] for _ in range(4)
        ]
    patched, wrapped = map(statistics.fmean, zip(*rounds, strict=True))
    return (
        f"{tuning.best.config}: {original / patched:.1f}× as fast as before,"
        f" {wrapped / patched:.2f} of by hand"
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or [*WORKLOADS, "tune"]:
        print(
            name,
            patch_over_by_hand() if name == "tune" else f"{burst_over_own(*WORKLOADS[name]):.3f}",
            flush=True,
        )
