"""How soon do answers come, against running the script afresh?

Run: python benchmarks/quickness.py [PART ...]
"""

import gc
import statistics
import subprocess
import sys
import threading
import time

import psutil
from common import IMAGES, from_start, script

import workbench as wb
from workbench.measure import workers
from workbench.panel.panel import Panel


def opened(bench: wb.Workbench) -> Panel:
    panel = bench.panel()
    panel.run()
    panel.wait()
    return panel


def toggle(panel: Panel, config: wb.Config) -> tuple[float, float]:
    """Time the first number and the verdict, from a change of the controls, debounce included."""
    view, firsts, verdicts = panel._view, [], []

    def on_draw(_: object) -> None:
        if len(view.rows) > 1 and view.rows[-1].running and view.rows[-1].throughput:
            firsts.append(time.perf_counter())
        elif firsts and view.rows[-1].final_verdict:  # the time of the whole job follows it
            verdicts.append(time.perf_counter())

    view.table.observe(on_draw, "value")
    started = time.perf_counter()
    panel._controls.show(config)
    panel.wait()
    view.table.unobserve(on_draw, "value")
    return firsts[0] - started, verdicts[0] - started


def answers() -> None:
    fresh, first_step = map(
        statistics.median, zip(*(from_start(*IMAGES) for _ in range(3)), strict=True)
    )
    print(f"afresh: {fresh:.1f} s, its first step {first_step:.2f} s")
    with wb.Workbench.from_script(IMAGES[0], IMAGES[1:]) as bench:
        panel = opened(bench)
        sizes = (4, 128, 8, 256, 2, 5, 130, 9, 250, 3, 6, 160, 7, 200, 10)
        times = [toggle(panel, wb.Config(batch_size=size)) for size in sizes]
        first, verdict = map(statistics.median, zip(*times, strict=True))
        print(
            f"first number: {first:.2f} s, {first / (0.5 + 1.25 * first_step):.2f} of what is"
            " allowed"
        )
        print(f"plain verdict: {verdict:.1f} s, {verdict / (2 * fresh):.3f} of two fresh runs")
        print("  each:", *(f"{seconds:.1f}" for _, seconds in times))

        workers.warm.release()
        alive, done = [], threading.Event()

        def count_workers() -> None:
            while not done.wait(0.5):
                alive.append(len(psutil.Process(workers.launcher.pid).children()))

        threading.Thread(target=count_workers).start()
        sweep = bench.sweep(
            batch_size=[8, 32, 128], prefetch=[0, "auto"], steps_per_execution=[1, 8]
        )
        done.set()
        print(
            f"sweep of 12: {sweep.seconds:.0f} s, {sweep.seconds / (12 * fresh):.2f} of 12 fresh"
            " runs"
        )
        print(
            f"  at most {max(alive)} workers;",
            [(trial.verdict, trial.turns) for trial in sweep.trials],
        )


def importing() -> None:
    code = "import time; t = time.perf_counter(); import workbench; print(time.perf_counter() - t)"
    seconds = [
        float(subprocess.run([sys.executable, "-c", code], capture_output=True).stdout)
        for _ in range(5)
    ]
    print(f"import workbench: {statistics.median(seconds):.2f} s")


def toggles() -> None:
    """200 changes between warm settings, and then a redraw of 30 runs."""
    with script("mlp().fit(rows(4096).batch(32))") as path, wb.Workbench.from_script(path) as bench:
        panel, process = opened(bench), psutil.Process()
        for count in range(1, 201):
            panel._controls.show(wb.Config(batch_size=(2, 512, 1024)[count % 3]))
            # Most are overtaken by the next change, as a user's are; every seventh runs to its
            # verdict.
            panel.wait(None if count % 7 == 1 or count == 200 else 0.35)
            if count % 50 == 0:
                gc.collect()
                print(
                    f"after {count} toggles: {process.memory_info().rss / 1e6:.0f} MB,"
                    f" {process.num_fds()} files"
                )
        seconds = []
        for _ in range(15):
            started = time.perf_counter()
            panel._redraw()
            seconds.append(time.perf_counter() - started)
        print(
            f"redraw of {len(panel._view.rows) - 1} runs:"
            f" {statistics.median(seconds) * 1000:.0f} ms"
        )


LARGE = """
    x, y = np.ones(({rows}, 1000), "float32"), np.zeros({rows})
    compiled(keras.Input((1000,))).fit({data})
"""


def large_arrays() -> None:
    slices = "tf.data.Dataset.from_tensor_slices((x, y)).shuffle(1000).batch(32)"
    for way, data in {"directly": "x, y", "through from_tensor_slices": slices}.items():
        seconds = []
        for rows in (7_500, 750_000):
            with (
                script(LARGE.format(rows=rows, data=data)) as path,
                wb.Workbench.from_script(path) as bench,
            ):
                panel = opened(bench)
                seconds.append(
                    statistics.median(
                        toggle(panel, wb.Config(batch_size=n))[1] for n in (4, 256, 512)
                    )
                )
                usages = [
                    worker.memory_info()
                    for worker in psutil.Process(workers.launcher.pid).children()
                ]
        print(
            f"3 GB {way}: a toggle takes {seconds[1]:.1f} s, {seconds[1] / seconds[0]:.2f} of"
            " 30 MB;",
            end=" ",
        )
        print(
            f"a worker holds {max(usage.rss - usage.shared for usage in usages) / 1e6:.0f} MB of"
            " its own"
        )


if __name__ == "__main__":
    for part in sys.argv[1:] or ("importing", "answers", "toggles", "large_arrays"):
        globals()[part]()
