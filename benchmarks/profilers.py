"""How much pyinstrument, and the timeline's own sampler, slow down the code that they watch."""

import contextlib
import threading
import timeit
from collections.abc import Iterator

import keras
import numpy as np
import pandas as pd
import pyinstrument
import tensorflow as tf

from workbench.dry_run.timing.sampler import sample_main_thread

INTERVAL = 0.01
table = pd.DataFrame(np.random.rand(20_000, 2), columns=["a", "b"])
x = np.random.rand(32, 20).astype("float32")
model = keras.Sequential([keras.Input((20,)), keras.layers.Dense(1)])
optimizer = keras.optimizers.Adam()


def eager_steps() -> None:
    for _ in range(64):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)


def iterrows() -> None:
    sum(row["a"] + row["b"] for _, row in table.iterrows())


def row_wise_apply() -> None:
    table.apply(lambda row: row["a"] + row["b"], axis=1)


@contextlib.contextmanager
def sampled() -> Iterator[None]:
    stop = threading.Event()

    def sample() -> None:
        while not stop.wait(INTERVAL):
            sample_main_thread()

    threading.Thread(target=sample).start()
    yield
    stop.set()


WATCHERS = {
    "nothing": contextlib.nullcontext,
    "pyinstrument": lambda: pyinstrument.Profiler(INTERVAL, async_mode="disabled"),
    "ours": sampled,
}

if __name__ == "__main__":
    for work in (eager_steps, iterrows, row_wise_apply):
        seconds: dict[str, list[float]] = {name: [] for name in WATCHERS}
        for _ in range(5):
            for name, watcher in WATCHERS.items():
                with watcher():
                    seconds[name].append(timeit.timeit(work, number=1))
        plain = min(seconds.pop("nothing"))
        print(work.__name__, {name: round(min(each) / plain, 2) for name, each in seconds.items()})
