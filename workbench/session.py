"""A snapshot and the results measured on it. The API, the panel and the command line all go through here."""

import contextlib
import dataclasses
import datetime
import shutil
import threading
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from workbench.capture.workload import Workload
from workbench.config import Config
from workbench.errors import BadValueError
from workbench.live_model import LiveModel
from workbench.measure import gpus, workers
from workbench.measure.arguments import read_options
from workbench.measure.machine import this_machine
from workbench.measure.options import OnProgress, RunOptions, Task, WorkloadInfo
from workbench.questions.code.record import Code
from workbench.questions.compare.record import Comparison
from workbench.questions.diagnose.record import Diagnosis
from workbench.questions.fit.calls import FitPlan
from workbench.questions.fit.record import Training
from workbench.questions.fit.run import fit
from workbench.questions.profile.tensorboard import TensorBoardServers
from workbench.results.base import Result
from workbench.results.context import Snapshot
from workbench.results.results_file import Results
from workbench.results.step_times import Split
from workbench.runner import quiet

R = TypeVar("R")


class Session:
    def __init__(self, live: LiveModel) -> None:
        self._live, description = live, live.workload.description
        self.folder: Path = live.workload.folder
        self.unavailable: dict[str, str] = description.unavailable
        self.machine = this_machine(description.gpus, description.versions)
        self.keeps_workers = not description.gpus  # warm workers would hold the GPU against the user's own fit
        self.workload = self._describe(live.workload)
        self.listeners: list[Callable[[], None]] = []
        self.closed = False
        self._results: list[Result] = []
        self._code: dict[Config, Code] = {}
        self._tensorboards = TensorBoardServers()
        self._running: set[threading.Event] = set()
        self._changed = threading.Condition()

    def _describe(self, workload: Workload) -> WorkloadInfo:
        about = workload.description
        taken = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        snapshot = Snapshot(id=uuid.uuid4().hex[:8], name=about.name, parameters=about.parameters, taken=taken)
        gpu = gpus.GpuChoice.of(workload)
        return WorkloadInfo(workload.folder, snapshot, self.machine, about.written, self.unavailable, about.epochs, gpu)

    @property
    def snapshot(self) -> Snapshot:
        return self.workload.snapshot

    @property
    def written(self) -> Config:
        return self.workload.written

    def _renew_snapshot(self, options: RunOptions, was_trained: bool = False) -> RunOptions:
        """Take a new snapshot of the live model, and return the options that refer to it."""
        with quiet.sole_measurement(options.limits.cancel, lambda: None):  # nothing may read the snapshot now
            if self._live.refresh() or was_trained:
                self.end_workers()
                self.workload = self._describe(self._live.workload)
        return dataclasses.replace(options, workload=self.workload)

    def on_live_model(self, task: Task[R]) -> Task[R]:
        """Wrap `task` so that it runs on the model's current weights, and not on those of the snapshot."""

        def work(options: RunOptions, on_progress: OnProgress) -> R:
            with self._live.live_copy() as copy:
                workload = options.workload if copy is self._live.workload else self._describe(copy)
                return task.work(dataclasses.replace(options, workload=workload), on_progress)

        return Task(task.options, work)

    def fit(self, options: RunOptions, plan: FitPlan, callbacks: Any = None) -> Task[Training]:
        """The task that trains the live model in a worker, and writes the new weights back to it."""

        def work(options: RunOptions, on_progress: OnProgress) -> Training:
            options = self._renew_snapshot(options)
            workers.warm.release()
            with_callbacks = dataclasses.replace(plan, callbacks=self._live.send_callbacks(callbacks))
            training, fitted = fit(options, on_progress, with_callbacks)
            with quiet.sole_measurement(threading.Event(), lambda: None) if fitted else contextlib.nullcontext():
                problems = self._live.apply_fit(fitted)  # it may write the snapshot, which nothing may read meanwhile
            if reason := self._live.workload.left_behind.get("validation"):
                problems.append(f"It trained without your validation data. {reason}")
            if fitted:
                self._renew_snapshot(read_options(self.workload), was_trained=True)
            return dataclasses.replace(training, warnings=[*training.warnings, *problems])

        return Task(options, work)

    @property
    def results(self) -> Results:
        with self._changed:
            return Results(list(self._results), list(self._code.values()))

    @property
    def split(self) -> Split | None:
        """The parts of a step's time, from the latest diagnosis of the code as written."""
        diagnoses = (result for result in reversed(self._results) if isinstance(result, Diagnosis))
        return next((found.split for found in diagnoses if found.split and found.config == Config()), None)

    def gpu_warnings(self, holder: str) -> list[str]:
        """What keeps a measurement from having the GPU: `holder`, or that TensorFlow does not find it."""
        return list(filter(None, [holder if self.machine.gpus else gpus.not_found(self._live.workload)]))

    def gpu_notices(self) -> list[str]:
        """For the panel, which also says when the user's own settings leave a GPU unused."""
        found = [*self.gpu_warnings(self.workload.gpu.holder()), gpus.left_unused(self._live.workload)]
        return list(filter(None, found))

    def refuse_if_closed(self) -> None:
        if self.closed:
            raise BadValueError(
                "This Workbench is closed. Make a new one to measure; this one can still save and report."
            )

    def run(self, task: Task[R], on_progress: OnProgress) -> R:
        cancel = task.options.limits.cancel
        with self._changed:
            self.refuse_if_closed()
            self._running.add(cancel)
        try:
            holder = task.options.workload.gpu.holder()
            options = task.options.with_limits(gpu_holder=holder)
            return task.work(dataclasses.replace(options, warnings=self.gpu_warnings(holder)), on_progress)
        finally:
            self.keeps_workers &= not task.options.crowding.one_at_a_time
            if not self.keeps_workers:
                workers.warm.release()
            with self._changed:
                self._running.discard(cancel)
                self._changed.notify_all()

    def tensorboard(self, logdir: Path) -> str:
        self.refuse_if_closed()
        return self._tensorboards.address(read_options(self.workload), logdir)

    def record(self, result: Result) -> None:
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
        self._tensorboards.close()
        shutil.rmtree(self.folder, ignore_errors=True)
        self._notify()

    def _notify(self) -> None:
        for listener in list(self.listeners):
            listener()
