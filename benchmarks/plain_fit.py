"""A plain `model.fit` of a script in a process of its own, one epoch at a time on request."""

import runpy
import sys
import time
from typing import Any

import keras


def run(path: str) -> None:
    real_fit = keras.Model.fit

    def fit(model: Any, x: Any, **_: Any) -> None:
        real_fit(model, x, epochs=1, verbose=0)
        print("ready", flush=True)
        for line in sys.stdin:
            ends: list[float] = []

            def on_epoch_end(*_: Any, ends: list[float] = ends, seconds: float = float(line)) -> None:
                ends.append(time.perf_counter())
                model.stop_training = ends[-1] - ends[0] > seconds

            hooks = keras.callbacks.LambdaCallback(
                on_train_begin=lambda _, ends=ends: ends.append(time.perf_counter()), on_epoch_end=on_epoch_end
            )
            real_fit(model, x, epochs=10**6, verbose=0, callbacks=[hooks])
            print(len(ends) - 1, ends[-1] - ends[0], flush=True)

    keras.Model.fit = fit
    del sys.argv[0]
    runpy.run_path(path, run_name="__main__")


if __name__ == "__main__":
    run(sys.argv[1])
