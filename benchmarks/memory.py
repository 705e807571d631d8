"""Does peak memory repeat, rise with the batch, and extrapolate for a cache?

Run: python benchmarks/memory.py
"""

import subprocess
import sys

from common import IMAGES, fresh_compare, script

import workbench as wb

CACHED = """
    example = lambda i: (tf.fill([25_000], tf.cast(i, tf.float32) / 4000), i % 4)
    data = tf.data.Dataset.range(4000).map(example)
    data = data.map(slow(0.001))
    data = data.cache() if sys.argv[1:] else data
    compiled(keras.Input((25_000,))).fit(data.batch(32), epochs=2, verbose=0)
    print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


if __name__ == "__main__":
    with wb.Workbench.from_script(IMAGES[0], IMAGES[1:]) as bench:
        sizes = (8, 256, 1024)
        repeats = [
            fresh_compare(bench, *(wb.Config(batch_size=size) for size in sizes), effort=0.5)
            for _ in range(4)
        ]
        for index, size in enumerate(sizes):
            peaks = [comparison.trials[index].peak_host_memory / 1e6 for comparison in repeats]
            print(
                f"batch {size}: {min(peaks):.0f} to {max(peaks):.0f} MB,"
                f" {max(peaks) / min(peaks) - 1:.1%} apart"
            )

    with script(CACHED) as path, wb.Workbench.from_script(path) as bench:
        comparison = fresh_compare(bench, wb.Config(cache=True))
        predicted = comparison.trials[0].peak_host_memory - comparison.baseline.peak_host_memory
        without, cached = (
            int(
                subprocess.run(
                    [sys.executable, path, *flag], capture_output=True, check=True
                ).stdout
            )
            * 1024
            for flag in ((), ("cache",))
        )
        print(
            f"a cache: {predicted / 1e6:.0f} MB {comparison.trials[0].provenance},"
            f" {(cached - without) / 1e6:.0f} real"
        )
