"""A snapshot and the results measured on it.

The API, the panel and the command line all go through here.
"""

import dataclasses
import datetime
import functools
import os
import threading
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from workbench.capture.workload import Workload
from workbench.config import Config
from workbench.errors import BadValueError
from workbench.live_model import LiveModel
from workbench.live_weights import LiveWeights
from workbench.measure import gpus, workers
from workbench.measure.arguments import read_options
from workbench.measure.machine import this_machine
from workbench.measure.options import OnProgress, Progress, RunOptions, Task, WorkloadInfo
from workbench.questions.code.record import Code
from workbench.questions.code.run import code_task
from workbench.questions.compare.record import Comparison
from workbench.questions.compress.record import Compression, guard_saving
from workbench.questions.diagnose.record import Diagnosis
from workbench.questions.fit.calls import FitPlan
from workbench.questions.fit.record import Training
from workbench.questions.fit.run import fit
from workbench.questions.profile.tensorboard import TensorBoardServers
from workbench.questions.tune.space import Known
from workbench.result_log import ResultLog
from workbench.results.base import OTHER_WEIGHTS, Result, mismatch
from workbench.results.context import Snapshot
from workbench.results.entries import records_in
from workbench.results.first_look import FirstLook
from workbench.results.results_file import LiveResults, Results
from workbench.results.trial import Trial
from workbench.runner import quiet
from workbench.runner.scratch import remove_folder

R = TypeVar("R")


class Session:
    def __init__(self, live: LiveModel) -> None:
        self._live, description = live, live.workload.description
        self.folder: Path = live.workload.folder
        self.unavailable: dict[str, str] = description.unavailable
        self.machine = this_machine(description.gpus, description.versions)
        # Warm workers would hold the GPU against the user's own fit.
        self.keeps_workers = not description.gpus
        self.weights = LiveWeights(live)
        self.workload = self._describe(live.workload)
        self.listeners: list[Callable[[], None]] = []
        self.closed = False
        self.log = ResultLog()
        self._tensorboards = TensorBoardServers()
        self._running: set[threading.Event] = set()
        self._is_training = False
        self._changed = threading.Condition()

    def _describe(self, workload: Workload) -> WorkloadInfo:
        about = workload.description
        taken = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        fingerprint, _ = workload.fingerprints()
        snapshot = Snapshot(
            id=uuid.uuid4().hex[:8],
            name=about.name,
            parameters=about.parameters,
            taken=taken,
            fingerprint=fingerprint,
            weights=workload.weights,
        )
        gpu = gpus.GpuChoice.of(workload)
        facts = (
            about.written,
            self.unavailable,
            about.epochs,
            gpu,
            about.own_callbacks,
            about.whole_steps,
        )
        info = WorkloadInfo(
            workload.folder,
            snapshot,
            self.machine,
            *facts,
            not workload.calls_own_fit,
            about.capabilities,
            workload.remarks,
        )
        if workload.script:
            return dataclasses.replace(
                info, seconds_to_training=workload.script.seconds_to_training
            )
        return info

    @property
    def snapshot(self) -> Snapshot:
        return self.workload.snapshot

    @property
    def written(self) -> Config:
        return self.workload.written

    @property
    def model(self) -> Any:
        if not self._live.has_model:
            self.refuse_if_closed()
        return self._live.model

    def shares_model_with(self, other: "Session") -> bool:
        is_live = all(
            each._live.has_model and each.workload.capabilities.has_one_model
            for each in (self, other)
        )  # noqa: SLF001
        return other is self or (is_live and other.model is self.model)

    def renew_snapshot(self, was_trained: bool = False) -> None:
        """Take a new snapshot of the live model.

        Call it within `in_turn`, since nothing may read the old one.
        """
        if self._live.refresh() or was_trained:
            self.end_workers()
            self.workload = self._describe(self._live.workload)

    def in_turn(self, task: Task[R]) -> Task[R]:
        """Wrap `task` so that nothing else in this kernel measures or trains from its start to its end."""

        def work(options: RunOptions, on_progress: OnProgress) -> R:
            with quiet.sole_measurement(
                options.limits.cancel, lambda: on_progress(Progress(quiet.WAITING, 0))
            ):
                # A training that it waited for may have renewed the snapshot.
                return task.work(dataclasses.replace(options, workload=self.workload), on_progress)

        return Task(task.options, work)

    def on_live_model(self, task: Task[Compression]) -> Task[Compression]:
        """Wrap `task` so that it runs on the model's current weights, and not on those of the snapshot."""

        def work(options: RunOptions, on_progress: OnProgress) -> Compression:
            with self._live.live_copy() as copy:
                workload = options.workload if copy is self._live.workload else self._describe(copy)
                compression = task.work(
                    dataclasses.replace(options, workload=workload), on_progress
                )
            # Or their files would wait for the GC.
            without_variants = dataclasses.replace(compression, variants=[])
            guard_saving(compression, functools.partial(self.weights.differ_from, without_variants))
            return compression

        return self.in_turn(Task(task.options, work))

    def fit(self, options: RunOptions, plan: FitPlan, callbacks: Any = None) -> Task[Training]:
        """The task that trains the live model in a worker, and writes the new weights back to it."""

        def work(options: RunOptions, on_progress: OnProgress) -> Training:
            self._is_training = True
            try:
                return self._train(options, on_progress, plan, callbacks)
            finally:
                self._is_training = False

        return self.in_turn(Task(options, work))

    def _train(
        self, options: RunOptions, on_progress: OnProgress, plan: FitPlan, callbacks: Any
    ) -> Training:
        self.renew_snapshot()
        workers.warm.release()
        with_callbacks = dataclasses.replace(plan, callbacks=self._live.send_callbacks(callbacks))
        fitted = None
        try:
            training, fitted = fit(
                dataclasses.replace(options, workload=self.workload), on_progress, with_callbacks
            )
        finally:
            problems = self._live.apply_fit(fitted)
        if reason := self._live.workload.left_behind.get("validation"):
            problems.append(f"It trained without your validation data. {reason}")
        if fitted:
            self.renew_snapshot(was_trained=True)
        warnings = [*training.warnings, *problems]
        return dataclasses.replace(
            training, warnings=warnings, trained_weights=self.snapshot.weights
        )

    @property
    def results(self) -> Results:
        return LiveResults(**vars(self.log.results), weights_differ=self.weights.differ_from)

    @property
    def first_look(self) -> FirstLook | None:
        """The latest look for faults in this model and data, which may come from a file."""
        looks = self.log.looks
        same = [look for look in looks if look.snapshot.fingerprint == self.snapshot.fingerprint]
        own = [look for look in looks if not self.log.is_taken_up(look)]
        return next(reversed(same or own), None)

    @property
    def known(self) -> Known:
        """What the results on this snapshot have shown of the code as written, for `tune`."""
        own: list[Result] = [
            each for each in self.results.results if isinstance(each, Diagnosis | Comparison)
        ]
        own = [each for each in own if not self.mismatch(each)]
        own = [each for each in own if each.snapshot.fingerprint == self.snapshot.fingerprint]
        diagnoses = [
            each
            for each in own
            if isinstance(each, Diagnosis) and each.split and each.config == Config()
        ]
        compared = [
            each for each in own if isinstance(each, Comparison) and not each.is_of_versions
        ]
        trials = [trial for each in compared for trial in each.trials] + [
            t for each in diagnoses for t in each.trials
        ]
        fixes = [
            finding.fix for latest in diagnoses[-1:] for finding in latest.findings if finding.fix
        ]
        return Known(diagnoses[-1].split if diagnoses else None, fixes, trials)

    def mismatch(self, result: Result) -> str:
        """How what a result was measured on differs from now: it was taken up from a file, or the weights changed."""
        differs = (
            mismatch(result, self.snapshot, self.machine) if self.log.is_taken_up(result) else ""
        )
        is_same_model = not differs or result.snapshot.fingerprint == self.snapshot.fingerprint
        return OTHER_WEIGHTS if is_same_model and self.weights.differ_from(result) else differs

    def code(self, config: Config, trial: Trial | None = None) -> Task[Code]:
        """The task that writes the code, given `trial` or else what the latest trial of that Config has shown."""
        trials = (
            part
            for result in self.results.results
            for part in records_in(result)
            if isinstance(part, Trial)
        )
        own = [
            each
            for each in trials
            if each.config == config and each.snapshot.id == self.snapshot.id
        ]
        finished = [each for each in [*own, *filter(None, [trial])] if each.status != "cancelled"]
        return code_task(self.workload, config, finished[-1] if finished else None)

    def gpu_warning(self, holder: str) -> str:
        """What keeps a measurement from having the GPU: `holder`, or that TensorFlow does not find it."""
        return holder if self.machine.gpus else gpus.not_found(self._live.workload)

    def gpu_notices(self) -> list[str]:
        """For the panel, which also says when the user's own settings leave a GPU unused."""
        found = [
            self.gpu_warning(self.workload.gpu.holder()),
            gpus.left_unused(self._live.workload),
        ]
        return list(filter(None, found))

    def refuse_if_closed(self) -> None:
        if self.closed:
            raise BadValueError(
                "This Workbench is closed. Make a new one to measure; this one can still save and"
                " report."
            )

    def run(self, task: Task[R], on_progress: OnProgress) -> R:
        cancel = task.options.limits.cancel
        with self._changed:
            self.refuse_if_closed()
            self._running.add(cancel)
        try:
            holder = task.options.workload.gpu.holder()
            options = task.options.with_limits(gpu_holder=holder)
            warning = self.gpu_warning(holder)
            return task.work(
                dataclasses.replace(options, warnings=[warning] if warning else []), on_progress
            )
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
        self.log.add(result)
        self._notify()

    def replace(self, old: Comparison, new: Comparison | None) -> None:
        self.log.replace(old, new)
        self._notify()

    def undo(self) -> None:
        self.log.undo()
        self._notify()

    def autosave(self, path: str | os.PathLike[str]) -> list[Result]:
        taken_up = self.log.start_autosave(path)
        self._notify()
        return taken_up

    def end_workers(self) -> None:
        workers.warm.release(lambda key: key[0] == self.folder)

    def close(self) -> None:
        with self._changed:
            self.closed = True
            for cancel in self._running:
                cancel.set()
            # A training gets as long as it needs to hand over its weights.
            was_training = self._is_training
            self._changed.wait_for(lambda: not self._running, timeout=None if was_training else 10)
        self.end_workers()
        self._tensorboards.close()
        if was_training:
            _ = self._live.model  # a script's weights would go with the snapshot
        remove_folder(self.folder)
        self._notify()

    def _notify(self) -> None:
        for listener in list(self.listeners):
            listener()
