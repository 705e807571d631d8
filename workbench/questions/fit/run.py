"""Train for real in workers, and start them again from the last checkpoint when one is lost."""

import contextlib
import dataclasses
import math
import signal
import threading
from collections.abc import Iterator
from typing import Any

from workbench.measure.cluster import FOR_THE_CHIEF, follow
from workbench.measure.context import Failed, Inquiry
from workbench.measure.options import OnProgress, Progress, Question
from workbench.protocol.messages import Failure, FitPlan, FitProgress, Fitted
from workbench.questions.fit.record import Training

_MOST_RESTARTS = 3  # in a row, without a new checkpoint


def fit(question: Question, on_progress: OnProgress, plan: FitPlan) -> tuple[Training, Fitted | None]:
    """A first interrupt, or a cancel, ends the training at its next step and keeps it. A second ends the workers."""
    asked_to_stop = question.limits.cancel
    limits = dataclasses.replace(question.limits, cancel=threading.Event())
    inquiry = Inquiry(dataclasses.replace(question, limits=limits), on_progress)
    trainer = _Trainer(inquiry, plan, on_progress)
    with inquiry.running(), trainer.stopping_gently(asked_to_stop):
        trainer.run()
    fields: dict[str, Any] = {"restarts": trainer.restarts}
    if fitted := trainer.fitted:
        readback = fitted.readback
        inquiry.warnings += [*readback.cautions, *readback.without_effect()]
        history = {name: list(map(_finite, values)) for name, values in fitted.fields["history"].items()}
        fields |= fitted.fields | {"ignored": readback.ignored, "emulated": readback.provenance == "emulated"}
        fields["history"] = history
        if fitted.interrupted:
            inquiry.status, inquiry.message = (
                "cancelled",
                "Stopped before its last epoch. The model keeps what it learnt.",
            )
    elif inquiry.status == "cancelled":
        inquiry.message = "Stopped before it finished. The model is as it was."
    return Training(**inquiry.answer(), **fields), fitted


def _finite(value: object) -> float | None:
    return value if isinstance(value, float) and math.isfinite(value) else None


class _Trainer:
    def __init__(self, inquiry: Inquiry, plan: FitPlan, on_progress: OnProgress) -> None:
        self.inquiry, self.plan, self.on_progress = inquiry, plan, on_progress
        self.fitted: Fitted | None = None
        self.restarts = self.in_vain = 0
        self.is_training = False

    @contextlib.contextmanager
    def stopping_gently(self, asked: threading.Event) -> Iterator[None]:
        ended = threading.Event()

        def watch() -> None:
            while not ended.wait(0.05):
                if asked.is_set():
                    self.plan.stop_file.touch() if self.is_training else self.inquiry.question.limits.cancel.set()

        def on_interrupt(*_: object) -> None:
            if asked.is_set():
                raise KeyboardInterrupt
            asked.set()

        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, on_interrupt))
            watcher = threading.Thread(target=watch, daemon=True)
            watcher.start()
            stack.callback(self.plan.stop_file.unlink, missing_ok=True)
            stack.callback(watcher.join)
            stack.callback(ended.set)
            yield

    def run(self) -> None:
        hosts = self.plan.hosts
        while failure := (self._follow() if hosts and hosts.rank else self._lead()):
            self.in_vain += 1
            if not failure.lost or self.in_vain > _MOST_RESTARTS:
                raise Failed(failure)
            if not self.plan.checkpoint:
                remedy = "With a checkpoint folder, fit goes on after such a loss."
                raise Failed(Failure(failure.status, f"{failure.message} {remedy}"))
            self.restarts += 1
            self.inquiry.warnings.append(f"{failure.message.partition('. ')[0]}. It resumed from the last checkpoint.")

    def _follow(self) -> Failure | None:
        assert self.plan.hosts
        self.inquiry.tell("working for the chief")
        self.inquiry.notes.append(FOR_THE_CHIEF)
        self.in_vain = 0  # the chief counts; once it gives up, nobody answers the roll call
        return (
            follow(self.inquiry, "questions.fit.worker.training", self.inquiry.question.baseline, plan=self.plan)
            if self.plan.hosts.takes_part
            else None
        )

    def _lead(self) -> Failure | None:
        self.is_training = False
        self.inquiry.tell("starting")
        probe = self.inquiry.probe("questions.fit.worker.training", plan=self.plan)
        try:
            while isinstance(message := probe.receive(), FitProgress):
                if message.steps:  # from here on, validation and callbacks may take as long as they like
                    self.is_training, probe.limits = True, dataclasses.replace(probe.limits, timeout=None)
                self._show(message)
        except Failed as failed:
            return failed.failure
        self.fitted = message
        return None

    def _show(self, message: FitProgress) -> None:
        if message.saved:
            self.in_vain = 0
        if message.warning:
            self.inquiry.warnings.append(message.warning)
        if message.printed:
            self.on_progress(Progress("training", self.inquiry.done, printed=message.printed))
        if message.activity:
            self.inquiry.tell(message.activity, message.done)
