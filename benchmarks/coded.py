"""The published experiment on coded SGD.

It measures the time to the same accuracy on Fashion-MNIST, over an emulated multicast link.

Run: python benchmarks/coded.py [dnn|cnn ...]. Each takes about two minutes.
"""

import contextlib
import dataclasses
import sys

from common import IMAGES, script

import workbench as wb
from workbench.config.schemes import Scheme
from workbench.measure.arguments import read_options
from workbench.measure.context import RunContext
from workbench.questions.scale.calls import StartCluster, TurnRequest
from workbench.questions.scale.run import ScaleCluster

WORKERS, REDUNDANCY, LINK = 4, 3, 100
SWEEP = (30, 100, 300, 1_000, 10_000)
TARGET, STRETCH, MOST_ROUNDS = 0.78, 5, 300
# Less time than synchronous, and than asynchronous.
PUBLISHED = {"dnn": (0.5397, 0.2689), "cnn": (0.3911, 0.2637)}
LAYERS = {
    "dnn": "layers.Flatten(), layers.Dense(128, 'relu'), layers.Dense(64, 'relu')",
    "cnn": (
        "layers.Conv2D(8, 3, activation='relu'), layers.MaxPooling2D(), layers.Conv2D(16, 3,"
        " activation='relu'), layers.MaxPooling2D(), layers.Flatten(), layers.Dense(128, 'relu')"
    ),
}
BODY = """
    import gzip
    read = lambda name, offset: np.frombuffer(gzip.open(f"{sys.argv[1]}/fashion-mnist/t10k-{name}-ubyte.gz").read(), "uint8", offset=offset)
    x, y = read("images-idx3", 16).reshape(-1, 28, 28, 1) / 255, read("labels-idx1", 8)
    model = keras.Sequential([keras.Input((28, 28, 1)), LAYERS, layers.Dense(10, "softmax")])
    model.compile(keras.optimizers.Adam(0.002), "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(x[:8960], y[:8960], batch_size=32, validation_data=(x[9000:], y[9000:]), validation_batch_size=500)
"""
NAMES = ("coded", "sync_server", "async_server", "presummed", "all_reduce")
SCHEMES = {name: Scheme.of(name, WORKERS, REDUNDANCY) for name in NAMES}


def time_to_accuracy(cluster: ScaleCluster, scheme: Scheme) -> tuple[float, int]:
    """The seconds of training, without those of evaluation, and the rounds."""
    request = TurnRequest(scheme, STRETCH, LINK, evaluate=True)
    cluster.take_turn(TurnRequest(scheme, 2))
    seconds = 0.0
    for rounds in range(STRETCH, MOST_ROUNDS + 1, STRETCH):
        result = cluster.take_turn(dataclasses.replace(request, from_start=rounds == STRETCH))
        seconds += result.turn.seconds
        if result.logs["val_accuracy"] >= TARGET:
            return seconds, rounds
    raise SystemExit(f"{scheme.name} did not reach {TARGET:.0%} in {MOST_ROUNDS} rounds")


def measure(name: str) -> None:
    with (
        script(BODY.replace("LAYERS", LAYERS[name])) as path,
        wb.Workbench.from_script(path, [IMAGES[1]]) as bench,
    ):
        config = wb.Config(strategy="multi_worker", threads=1)
        context = RunContext(read_options(bench._session.workload), lambda _: None)
        with contextlib.closing(
            ScaleCluster(context, StartCluster(WORKERS, 280), config)
        ) as cluster:
            print(
                f"{name}: a gradient of {cluster.costs.gradient_bytes / 1e3:.0f} kB; to"
                f" {TARGET:.0%} at {LINK} Mbit/s"
            )
            reached = {each: time_to_accuracy(cluster, scheme) for each, scheme in SCHEMES.items()}
            published = dict(zip(("sync_server", "async_server"), PUBLISHED[name], strict=True))
            for each, (seconds, rounds) in reached.items():
                beside = f" (published: {published[each]:.2%})" if each in published else ""
                saved = 1 - reached["coded"][0] / seconds
                print(
                    f"  {each:<13} {seconds:5.1f} s, {rounds:3} rounds; coded takes {saved:.0%}"
                    f" less{beside}"
                )
            print("  coded's step over that of", *NAMES[1:])
            for link, multicast in [*((link, True) for link in SWEEP), (LINK, False)]:
                steps = dict.fromkeys(NAMES, 0.0)
                for _ in range(3):
                    for each, scheme in SCHEMES.items():
                        steps[each] += cluster.take_turn(
                            TurnRequest(
                                scheme, 1 + link // 100 if link < 1000 else 8, link, multicast
                            )
                        ).turn.seconds
                ratios = (f"{steps['coded'] / steps[each]:.2f}" for each in NAMES[1:])
                print(
                    f"  {link:>6} Mbit/s {'multicast' if multicast else 'unicast  '}",
                    *ratios,
                    flush=True,
                )


if __name__ == "__main__":
    for chosen in sys.argv[1:] or LAYERS:
        measure(chosen)
