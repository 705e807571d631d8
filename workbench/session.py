"""A snapshot and the results measured on it. The API, the panel and the command line all go through here."""

import dataclasses
import datetime
import shutil
import threading
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol, TypeVar

from workbench.config import Config
from workbench.measure import workers
from workbench.measure.machine import this_machine
from workbench.measure.options import OnProgress, Question, Subject
from workbench.protocol.messages import FitPlan, Fitted
from workbench.questions.code.record import Code
from workbench.questions.diagnose.record import Diagnosis, Split
from workbench.questions.fit.record import Training
from workbench.questions.fit.run import fit
from workbench.questions.profile.tensorboard import Boards
from workbench.questions.tasks import Task, Tasks
from workbench.results.context import Snapshot
from workbench.results.results_file import Result, Results
from workbench.results.trial import Comparison
from workbench.runner import quiet

R = TypeVar("R")


class Lender(Protocol):
    """The user's live objects, and the snapshot of them."""

    workload: Any

    def refresh(self) -> bool: ...

    def live_copy(self) -> AbstractContextManager[Any]: ...

    def lend_callbacks(self, given: Any) -> str: ...

    def take_back(self, fitted: Fitted | None) -> list[str]: ...


class Session:
    def __init__(self, lender: Lender) -> None:
        self._lender, about = lender, lender.workload.description
        self.folder: Path = lender.workload.folder
        self.unavailable: dict[str, str] = about.unavailable
        self.machine = this_machine(about.gpus)
        self.tasks = Tasks(self._subject(lender.workload))
        self.listeners: list[Callable[[], None]] = []
        self.closed = False
        self._results: list[Result] = []
        self._code: dict[Config, Code] = {}
        self._boards = Boards()
        self._running: set[threading.Event] = set()
        self._changed = threading.Condition()

    def _subject(self, workload: Any) -> Subject:
        about = workload.description
        taken = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        snapshot = Snapshot(id=uuid.uuid4().hex[:8], name=about.name, parameters=about.parameters, taken=taken)
        return Subject(workload.folder, snapshot, self.machine, about.written, self.unavailable, about.epochs)

    @property
    def snapshot(self) -> Snapshot:
        return self.tasks.subject.snapshot

    @property
    def written(self) -> Config:
        return self.tasks.subject.written

    def renew(self, question: Question) -> Question:
        """Take a new snapshot of the live model, and return the question about that one."""
        with quiet.sole_measurement(question.limits.cancel, lambda: None):  # no other question reads it meanwhile
            if self._lender.refresh():
                self.end_workers()
                self.tasks.subject = self._subject(self._lender.workload)
        return dataclasses.replace(question, subject=self.tasks.subject)

    def on_live_model(self, task: Task[R]) -> Task[R]:
        def work(question: Question, on_progress: OnProgress) -> R:
            with self._lender.live_copy() as workload:
                subject = question.subject if workload is self._lender.workload else self._subject(workload)
                return task.work(dataclasses.replace(question, subject=subject), on_progress)

        return Task(task.question, work)

    def fit(self, question: Question, plan: FitPlan, callbacks: Any = None) -> Task[Training]:
        def work(question: Question, on_progress: OnProgress) -> Training:
            question = self.renew(question)
            self.end_workers()
            lent = dataclasses.replace(plan, callbacks=self._lender.lend_callbacks(callbacks))
            training, fitted = fit(question, on_progress, lent)
            problems = self._lender.take_back(fitted)
            if reason := self._lender.workload.left_behind.get("validation"):
                problems.append(f"It trained without your validation data. {reason}")
            if fitted:
                self.renew(self.tasks.question())
            return dataclasses.replace(training, warnings=[*training.warnings, *problems])

        return Task(question, work)

    @property
    def results(self) -> Results:
        with self._changed:
            return Results(list(self._results), list(self._code.values()))

    @property
    def split(self) -> Split | None:
        """From the latest diagnosis of the code as written."""
        diagnoses = (result for result in reversed(self._results) if isinstance(result, Diagnosis))
        return next((found.split for found in diagnoses if found.split and found.config == Config()), None)

    def refuse_if_closed(self) -> None:
        if self.closed:
            raise ValueError("This Workbench is closed. Make a new one to measure; this one can still save and report.")

    def run(self, task: Task[R], on_progress: OnProgress) -> R:
        cancel = task.question.limits.cancel
        with self._changed:
            self.refuse_if_closed()
            self._running.add(cancel)
        try:
            return task.work(task.question, on_progress)
        finally:
            with self._changed:
                self._running.discard(cancel)
                self._changed.notify_all()

    def tensorboard(self, logdir: Path) -> str:
        self.refuse_if_closed()
        return self._boards.address(self.tasks.question(), logdir)

    def record(self, result: Result | Code) -> None:
        with self._changed:
            if isinstance(result, Code):
                self._code.pop(result.config, None)
                self._code[result.config] = result
            else:
                self._results.append(result)
        self._notify()

    def replace(self, old: Comparison, new: Comparison) -> None:
        with self._changed:
            self._results = [new if kept is old else kept for kept in self._results]
        self._notify()

    def end_workers(self) -> None:
        workers.warm.release(lambda key: key[0] == self.folder)

    def close(self) -> None:
        with self._changed:
            self.closed = True
            for cancel in self._running:
                cancel.set()
            self._changed.wait_for(lambda: not self._running, timeout=10)
        self.end_workers()
        self._boards.close()
        shutil.rmtree(self.folder, ignore_errors=True)
        self._notify()

    def _notify(self) -> None:
        for listener in list(self.listeners):
            listener()
