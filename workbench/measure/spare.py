"""A worker that has restored the snapshot before the next change of a knob, so that its first number comes sooner."""

import contextlib

from workbench.config import Config
from workbench.measure import workers
from workbench.measure.client import RunFailed, start_worker
from workbench.measure.options import OnProgress, RunOptions
from workbench.protocol.calls import SpareBurst
from workbench.runner import quiet
from workbench.runner.process import Cancelled


def prepare_spare(options: RunOptions, _: OnProgress) -> None:
    key = (options.workload.folder, None)
    with (
        contextlib.suppress(Cancelled, RunFailed),
        quiet.sole_measurement(options.limits.cancel, lambda: None),
    ):
        if kept := workers.warm.take(key):
            workers.warm.keep(key, *kept)
            return
        client = start_worker(SpareBurst(), options.workload.folder, Config(), options.limits)
        client.receive()
        workers.warm.keep(key, client.worker, None)
