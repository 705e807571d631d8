"""Does `capacity` predict peaks, and do recompute and accumulate lower them?

Run: python benchmarks/capacity.py
"""

from common import IMAGES, fresh_compare, script

import workbench as wb

DEEP = """
    blocks = [layers.Conv2D(32, 3, padding="same", activation="relu") for _ in range(16)]
    model = compiled(keras.Input((32, 32, 3)), *blocks, layers.GlobalAveragePooling2D())
    model.fit(rows(1024, 32, 32, 3).batch(128))
"""
WIDE = (
    'compiled(keras.Input((512,)), layers.Dense(4096, "relu"), layers.Dense(64)).fit(rows(32768,'
    " 512).batch(64))"
)


def predictions(name: str, bench: wb.Workbench, limit: str) -> None:
    capacity = bench.capacity(limit)
    largest = capacity.max_batch_size
    print(
        f"{name}: {largest} fits in {limit} at {capacity.predict(largest) / 1e6:.0f} MB;"
        f" {len(capacity.bursts)} bursts"
    )
    sizes = [round(largest * factor) for factor in (0.25, 0.6, 1.5)]
    for trial in fresh_compare(
        bench, *(wb.Config(batch_size=size) for size in sizes), effort=0.3
    ).trials:
        predicted = capacity.predict(trial.config.batch_size)
        print(
            f"  batch {trial.config.batch_size}: predicted ÷ measured {predicted / trial.peak:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    with wb.Workbench.from_script(IMAGES[0], IMAGES[1:]) as bench:
        predictions("images", bench, "1GB")
    with script(WIDE) as path, wb.Workbench.from_script(path) as bench:
        predictions("wide", bench, "1GB")
    with script(DEEP) as path, wb.Workbench.from_script(path) as bench:
        predictions("deep", bench, "700MB")
        options = fresh_compare(
            bench, wb.Config(recompute=True), wb.Config(batch_size=32, accumulate=4), effort=0.3
        )
        for trial in options.trials:
            print(
                f"{trial.config}: peak {trial.peak / options.baseline.peak:.2f}, speed"
                f" {trial.speedup:.2f}"
            )
