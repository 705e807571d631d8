"""What the benchmarks share: workloads as scripts, and plain Keras runs to compare with."""

import contextlib
import subprocess
import sys
import tempfile
import textwrap
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import workbench as wb
from workbench.bundle import bundled
from workbench.measure import workers

IMAGES = (Path(wb.__file__).parent / "examples" / "images.py", str(bundled("data")))

PRELUDE = """\
import os, sys, time
import keras
import numpy as np
import tensorflow as tf
from keras import layers

def rows(count, *shape):
    x = np.random.default_rng(0).random((count, *(shape or (16,))), "float32")
    return tf.data.Dataset.from_tensor_slices((x, np.arange(count) % 4))

def compiled(*parts, **options):
    model = keras.Sequential([*parts, layers.Dense(4, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", **options)
    return model

def mlp(**options):
    return compiled(keras.Input((16,)), layers.Dense(64, "relu"), **options)

def cnn(filters=32):
    convolutions = [layers.Conv2D(filters, 3, activation="relu") for _ in range(2)]
    return compiled(keras.Input((32, 32, 3)), *convolutions, layers.GlobalAveragePooling2D())

def through(function):
    return lambda x, y: (tf.ensure_shape(tf.numpy_function(function, [x], x.dtype), x.shape), y)

def slow(seconds):
    return through(lambda x: time.sleep(seconds) or x)
"""

warnings.filterwarnings("ignore", ".*disturb the measurement")


@contextlib.contextmanager
def script(body: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "workload.py"
        path.write_text(PRELUDE + textwrap.dedent(body))
        yield path


def fresh_compare(bench: wb.Workbench, *configs: wb.Config, effort: float = 1) -> wb.Comparison:
    workers.warm.release()
    comparison = bench.compare(*configs, effort=effort)
    for trial in (comparison.baseline, *comparison.trials):
        assert trial.status == "ok", trial.message
    return comparison


_AFRESH = """
import runpy, sys, time, keras
real_fit = keras.Model.fit
class Timer(keras.callbacks.Callback):
    first = None
    def on_train_batch_end(self, batch, logs=None):
        if self.first is None:
            self.first = time.perf_counter()
            print(self.first - self.called)
        self.model.stop_training = time.perf_counter() - self.first > 3
def fit(model, x, **_):
    Timer.called = time.perf_counter()
    real_fit(model, x, epochs=10**6, verbose=0, callbacks=[Timer()])
keras.Model.fit = fit
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def from_start(path: Path, *args: str) -> tuple[float, float]:
    """What people do today: run the script anew and time 3 s of steps.

    Gives its seconds and its first step's.
    """
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", _AFRESH, path, *args], capture_output=True, text=True, check=True
    )
    return time.perf_counter() - started, float(done.stdout)


class PlainFit(contextlib.AbstractContextManager["PlainFit"]):
    """A script's own `fit` in its own process, past its first epoch, and idle until asked."""

    def __init__(self, path: Path, *args: str) -> None:
        command = [sys.executable, Path(__file__).with_name("plain_fit.py"), path, *args]
        self._process = subprocess.Popen(
            command, stdin=-1, stdout=-1, stderr=subprocess.DEVNULL, text=True
        )
        self._process.stdout.readline()

    def epochs(self, seconds: float) -> tuple[float, float]:
        """Whole epochs for at least so long: their number and their seconds."""
        print(seconds, file=self._process.stdin, flush=True)
        count, took = map(float, self._process.stdout.readline().split())
        return count, took

    def __exit__(self, *_: object) -> None:
        self._process.communicate()
