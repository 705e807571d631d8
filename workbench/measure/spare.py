"""A worker that restores the snapshot in advance, so that a knob's first number comes sooner."""

import contextlib

from workbench.config import Config
from workbench.measure import workers
from workbench.measure.client import RunFailed, start_worker
from workbench.measure.context import measuring_alone
from workbench.measure.options import OnProgress, RunOptions
from workbench.protocol.calls import SpareBurst
from workbench.runner.process import Cancelled


def prepare_spare(options: RunOptions, _: OnProgress) -> None:
    key = (options.workload.folder, None)
    with contextlib.suppress(Cancelled, RunFailed), measuring_alone(options, lambda _: None):
        if kept := workers.warm.take(key):
            workers.warm.keep(key, *kept)
            return
        client = start_worker(SpareBurst(), options.workload.folder, Config(), options.limits)
        client.receive()
        workers.warm.keep(key, client.worker, None)
