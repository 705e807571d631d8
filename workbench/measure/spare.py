"""A worker that has restored the snapshot before the next change of a knob, so that its first number comes sooner."""

import contextlib

from workbench.config import Config
from workbench.measure import workers
from workbench.measure.context import Failed, Probe
from workbench.measure.options import OnProgress, Question
from workbench.runner import quiet
from workbench.runner.process import Cancelled


def prepare_spare(question: Question, _: OnProgress) -> None:
    key = (question.subject.folder, None)
    with contextlib.suppress(Cancelled, Failed), quiet.sole_measurement(question.limits.cancel, lambda: None):
        if kept := workers.warm.take(key):
            workers.warm.keep(key, *kept)
            return
        probe = Probe(question, "worker.timing.burst:spare", Config(), {})
        probe.receive()
        workers.warm.keep(key, probe.worker, None)
