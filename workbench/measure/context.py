"""The course of one question: its workers, its progress, and an end that keeps what was measured."""

import contextlib
import dataclasses
import datetime
import pickle
import re
import time
from collections.abc import Iterator
from typing import Any

from workbench.config import Config
from workbench.measure import workers
from workbench.measure.candidate import Arm
from workbench.measure.options import OnProgress, Progress, Question
from workbench.measure.scheduler import Heat
from workbench.protocol.messages import Failure, Request
from workbench.results.trial import Status, Trial
from workbench.runner import quiet
from workbench.runner.process import Cancelled, Limits, Worker, WorkerLost, ready_among


class Failed(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class Probe:
    """A worker that runs the entry point `workbench.worker.<entry>`."""

    def __init__(self, question: Question, entry: str, config: Config, options: dict[str, Any]) -> None:
        self.limits = question.limits
        if self.limits.cancel.is_set():
            raise Cancelled
        request = pickle.dumps(Request(question.subject.folder, config, options))
        name = entry if ":" in entry else f"{entry}:main"
        self.worker = Worker(workers.launcher, f"workbench.{name}", request)
        self.worker.begin(self.limits)

    def receive(self) -> Any:
        try:
            message = pickle.loads(self.worker.receive(self.limits))
        except WorkerLost as lost:
            message = workers.loss_as_failure(lost, self.limits)
        if isinstance(message, Failure):
            self.worker.close()
            raise Failed(message)
        return message

    @staticmethod
    def first_ready(probes: "list[Probe]") -> "Probe":
        """One that has something to say; after a second without any, the first, whose `receive` keeps the watch."""
        ready = ready_among([probe.worker for probe in probes], 1.0)
        return next((probe for probe in probes if probe.worker in ready), probes[0])

    def messages(self) -> Iterator[Any]:
        """Those of an entry point that returns nothing."""
        while (message := self.receive()) is not None:
            yield message


class Inquiry:
    def __init__(self, question: Question, on_progress: OnProgress) -> None:
        self.question, self.subject = question, question.subject
        self.status: Status = "ok"
        self.message = ""
        self.notes = list(question.notes)
        self.warnings: list[str] = []
        self.done = 0.0
        self.heat = Heat(self.tell)
        self._on_progress = on_progress
        self._arms: list[Arm] = []
        self._probes: list[Probe] = []
        self._started, self._began = datetime.datetime.now(datetime.UTC), time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def tell(self, activity: str, done: float | None = None) -> None:
        self.done = self.done if done is None else done
        self._on_progress(Progress(activity, self.done))

    def within(self, activity: str, until: float) -> OnProgress:
        """For a question within this one, which takes the progress up to `until`."""
        start = self.done
        return lambda progress: self.tell(activity, start + (until - start) * progress.done)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """A failure, a cancel or an interrupt ends the block and becomes the status."""
        cancel = self.question.limits.cancel
        try:
            with quiet.sole_measurement(cancel, lambda: self.tell("waiting for another measurement")):
                try:
                    yield
                finally:
                    self.end_workers()
                    self.warnings += self.heat.disturbances() if self._arms else []
        except Failed as failed:
            self.status, self.message = failed.failure.status, failed.failure.message
        except (Cancelled, KeyboardInterrupt):
            cancel.set()  # a question that this one is part of must end too
            self.status, self.message = "cancelled", "Stopped before it finished. What was measured is kept."

    def end_workers(self) -> None:
        for probe in self._probes:
            probe.worker.close()
        for arm in reversed(self._arms):
            arm.stop(keep_warm=True)

    def stop_if_cancelled(self) -> None:
        if self.question.limits.cancel.is_set():
            raise Cancelled

    def arm(self, config: Config, limits: Limits | None = None, **options: Any) -> Arm:
        self._arms.append(Arm(self.subject.folder, config, limits or self.question.limits, **options))
        self._arms[-1].alpha = 0.05  # it is not stopped by looks at its verdict
        return self._arms[-1]

    def trial(self, arm: Arm, is_baseline: bool = False) -> Trial:
        arm.done = arm.done or len(arm.turns) >= 2
        return arm.trial(self.subject.snapshot, is_baseline)

    def probe(self, entry: str, config: Config | None = None, **options: Any) -> Probe:
        self._probes.append(Probe(self.question, entry, self.question.baseline if config is None else config, options))
        return self._probes[-1]

    def ask(self, entry: str, config: Config | None = None, **options: Any) -> Any:
        """The one answer of an entry point."""
        probe = self.probe(entry, config, **options)
        with contextlib.closing(probe.worker):
            return probe.receive()

    def changed(self, **fields: Any) -> Question:
        return dataclasses.replace(self.question, **fields)

    def answer(self) -> dict[str, Any]:
        """The fields that every Answer has."""
        return {
            "config": self.question.baseline,
            "snapshot": self.subject.snapshot,
            "machine": self.subject.machine,
            "started": self._started.isoformat(timespec="seconds"),
            "seconds": self.seconds,
            "status": self.status,
            "message": self.message,
            "notes": list(dict.fromkeys(self.notes)),
            "warnings": list({re.sub(r"\d+%", "", warning): warning for warning in self.warnings}.values()),
        }


def require(arm: Arm) -> None:
    """End the question if this arm failed."""
    if arm.failure:
        raise Failed(arm.failure)
