"""A snapshot and the results measured on it. The API, the panel and the command line all go through here."""

import datetime
import shutil
import threading
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from workbench.analysis import workers
from workbench.analysis.board import Boards
from workbench.analysis.machine import this_machine
from workbench.analysis.question import OnProgress, Subject
from workbench.analysis.tasks import Task, Tasks
from workbench.config import Config
from workbench.records.code import Code
from workbench.records.comparison import Comparison
from workbench.records.context import Snapshot
from workbench.records.diagnosis import Diagnosis, Split
from workbench.records.results import Result, Results

R = TypeVar("R")


class Session:
    def __init__(
        self,
        folder: Path,
        name: str,
        parameters: int | None,
        gpus: list[str],
        written: Config,
        unavailable: dict[str, str],
        epochs: int | None,
    ) -> None:
        self.folder, self.written, self.unavailable = folder, written, unavailable
        taken = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        self.snapshot = Snapshot(id=uuid.uuid4().hex[:8], name=name, parameters=parameters, taken=taken)
        self.machine = this_machine(gpus)
        self.tasks = Tasks(Subject(folder, self.snapshot, self.machine, written, unavailable, epochs))
        self.listeners: list[Callable[[], None]] = []
        self.closed = False
        self._results: list[Result] = []
        self._code: dict[Config, Code] = {}
        self._boards = Boards()
        self._running: set[threading.Event] = set()
        self._changed = threading.Condition()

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
