"""The tests that need a GPU. They show its owner what this project has seen only on a stand-in."""

import os

from workbench.config import Config
from workbench.errors import BadValueError
from workbench.measure.crowding import IN_ALTERNATE_BURSTS
from workbench.measure.gpus import Card
from workbench.questions.compare.record import Comparison
from workbench.self_test.checkup import Examiner, NotAsExpected, expect, succeeded
from workbench.self_test.workloads import compared, export_to_litert, opened
from workbench.session import Session

_LARGE_SHARE = 0.7
_SLACK = 0.05  # of the GPU's memory


def examine_gpu(examiner: Examiner, session: Session, plain: Comparison, before: Card) -> None:
    """Run them all. `plain` is a comparison on `session`, and `before` the card ahead of it."""
    with examiner.test("GPU: it is used, with the script's TF32 setting and variables' devices"):
        succeeded(plain.baseline)
        device = plain.baseline.effective.device
        expect(device == "GPU:0", f"The burst ran on {device}.")
    with examiner.test("GPU: replicas are not set against another kind of device"):
        _test_replicas(session)
    with (
        examiner.test("GPU: an LSTM is exported without cuDNN"),
        opened(recurrent=True) as recurrent,
    ):
        export_to_litert(recurrent)
    with examiner.test("GPU: nothing else holds its memory"):
        if holder := session.workload.gpu.holder():
            raise NotAsExpected(holder)
    ballast = int(_LARGE_SHARE * (before.total - before.used))
    slack = _SLACK * before.total
    peak = 0
    with (
        examiner.test("GPU: a model that takes 70% of its free memory is compared"),
        opened(ballast=ballast) as heavy,
    ):
        large = compared(heavy, Config(batch_size=64))
        peak = large.baseline.peak_device_memory or 0
        succeeded(large.baseline, *large.trials)
        expect(
            IN_ALTERNATE_BURSTS in large.warnings,
            "Two copies of it were alive at once, which cannot be.",
        )
    with examiner.test("GPU: the peak is that of training"):
        expect(ballast <= peak <= ballast + slack, f"It holds {ballast:,} bytes, not {peak:,}.")
    with (
        examiner.test("GPU: too large a model is called out of memory"),
        opened(ballast=2 * before.total) as too_large,
    ):
        trial = compared(too_large).baseline
        expect(trial.status == "out_of_memory", f"Its status was {trial.status}. {trial.message}")
    with examiner.test("GPU: it is free again, and this process has not started it"):
        after = session.workload.gpu.read()
        expect(
            after and after.used <= before.used + slack,
            "Memory is still held after the last test.",
        )
        expect(
            after and os.getpid() not in after.processes.keys() - before.processes.keys(),
            "This process took it.",
        )


def _test_replicas(session: Session) -> None:
    try:
        (trial,) = compared(session, Config(strategy="mirrored")).trials
    except BadValueError:
        expect(
            len(session.machine.gpus) == 1, "Mirroring was refused, though there are several GPUs."
        )
    else:
        succeeded(trial)
        expect(trial.provenance != "emulated", "The replicas ran on the CPU.")
