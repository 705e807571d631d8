"""Is `fit` on one device as quick as a plain `model.fit`, and what does a checkpoint cost?

Run: python benchmarks/fitting.py. The two take turns epoch by epoch: each waits in a callback while
the other trains.
"""

import statistics
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

from common import script

import workbench as wb

EPOCHS = 80
WORKLOADS = {
    "tiny steps": "model, data = mlp(), rows(12_800).shuffle(12_800).batch(32)",
    "a small CNN": (
        "model, data = cnn(8), rows(1_600, 32, 32, 3).shuffle(1_600).map(lambda x, y:"
        " (tf.image.random_flip_left_right(x), y)).batch(32)"
    ),
}
TURNS = """
folder, (own, other) = sys.argv[1], sys.argv[2:4]

class InTurns(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        while epoch + (own > other) > (len(open(f"{folder}/{other}").readlines())):
            time.sleep(0.02)
        self.started = time.perf_counter()

    def on_epoch_end(self, epoch, logs=None):
        print(time.perf_counter() - self.started, file=open(f"{folder}/{own}", "a"), flush=True)

model.fit(data, epochs=EPOCHS, verbose=0, callbacks=[InTurns()])
"""

warnings.simplefilter("ignore")
for name, workload in WORKLOADS.items():
    with (
        script(workload + TURNS.replace("EPOCHS", str(EPOCHS))) as path,
        tempfile.TemporaryDirectory() as folder,
    ):
        files = [Path(folder, side) for side in ("ours", "plain")]
        for file in files:
            file.touch()
        plain = subprocess.Popen(
            [sys.executable, path, folder, "plain", "ours"], stderr=subprocess.DEVNULL
        )
        with (
            wb.Workbench.from_script(path, [folder, "ours", "plain"]) as bench,
            Path("/dev/null").open("w") as quiet,
        ):
            sys.stdout, shown = quiet, sys.stdout
            bench.fit()
            plain.wait()
            bench.fit(epochs=3, checkpoint=Path(folder, "kept"), callbacks=[])
            sys.stdout, cost = shown, bench.results[-1].checkpoints
        ours, theirs = (list(map(float, file.read_text().split()))[2:] for file in files)
        ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
        margin = 2 * statistics.stdev(ratios) / len(ratios) ** 0.5
        print(f"{name}: fit over model.fit {sum(ours) / sum(theirs):.2f} ± {margin:.2f}")
        print(
            f"  a checkpoint of {cost.size / 1e3:.0f} kB takes {1000 * cost.seconds:.0f} ms",
            flush=True,
        )
