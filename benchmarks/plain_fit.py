"""A script's own `fit` or loop in a process of its own, some epochs at a time on request."""

import builtins
import importlib
import sys
import time
from pathlib import Path
from typing import Any


class Epochs:
    """After the first epoch, wait for the seconds to train, then report the epochs' time."""

    def __init__(self) -> None:
        self.count, self.seconds, self.began = 0, 0.0, 0.0

    def ended(self, *_: Any, **__: Any) -> None:
        self.count += 1
        if (took := time.perf_counter() - self.began) > self.seconds:
            builtins.print(self.count, took, flush=True)
            if not (line := sys.stdin.readline()):
                sys.exit()
            self.count, self.seconds, self.began = 0, float(line), time.perf_counter()


def run(path: str) -> None:
    source, epochs = Path(path).read_text(), Epochs()
    library = importlib.import_module("tf_keras" if "import tf_keras" in source else "keras")
    real_fit = library.Model.fit

    def fit(model: Any, x: Any, **_: Any) -> None:
        hooks = library.callbacks.LambdaCallback(on_epoch_end=epochs.ended)
        real_fit(model, x, epochs=10**6, verbose=0, callbacks=[hooks])

    library.Model.fit = fit
    del sys.argv[0]
    # A loop prints once at each epoch's end.
    endless = source.replace("for epoch in range(", "for epoch in range(10**6 * ")
    exec(
        compile(endless, path, "exec"),
        {"__name__": "__main__", "__file__": path, "print": epochs.ended},
    )


if __name__ == "__main__":
    run(sys.argv[1])
