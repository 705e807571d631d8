"""What is wrong? Watch training for its first fault, examine what it learns, and look for leaks."""

import functools
from dataclasses import replace

from workbench.config import Config, changed
from workbench.config.knobs import knobs_with
from workbench.config.traits import Trait
from workbench.config.values import duration, read_argument
from workbench.measure.arguments import TIMEOUT, read_options, with_callbacks, without_cluster
from workbench.measure.client import RunFailed
from workbench.measure.context import RunContext
from workbench.measure.internal_errors import raise_if_internal
from workbench.measure.options import OnProgress, RunOptions, Task, WorkloadInfo
from workbench.protocol.remedies import SourcePatch
from workbench.protocol.rules import Hypothesis, errors_in
from workbench.questions.debug.calls import ExamineLearning, FindLeaks, WatchResult, WatchTraining
from workbench.questions.debug.retraining import TrainedFix, ask_with_progress
from workbench.questions.diagnose.record import Diagnosis, Learning, MemoryTrend
from workbench.questions.remedies.run import RemedyRunner
from workbench.results.finding import Finding
from workbench.runner import memory

DEBUG_BUDGET = 20.0
_LEAK_ROOM = 3_000_000_000  # bytes
_LEAK_SECONDS = (3.0, 8.0)  # the usual watch, and the longest while memory grows
_LEAST_EXAMINING = 8.0  # seconds


def debug_task(
    workload: WorkloadInfo,
    config: Config | None,
    budget: object = DEBUG_BUDGET,
    callbacks: bool = False,
    timeout: float = TIMEOUT,
) -> Task[Diagnosis]:
    workload.capabilities.require("debug")
    options = without_cluster(with_callbacks(read_options(workload, config, timeout), callbacks))
    # Faults are placed in the user's own rows and stages, which these knobs replace.
    replacing = [name for name in knobs_with(Trait.REPLACES_DATA) if getattr(options.config, name)]
    if replacing:
        plain = changed(options.config, **dict.fromkeys(replacing))
        note = f"It ran without {' and '.join(replacing)}."
        options = replace(options, config=plain, notes=[*options.notes, note])
    seconds = read_argument("budget", duration, budget)
    return Task(options, functools.partial(debug, budget=seconds, callbacks=callbacks))


def debug(
    options: RunOptions, on_progress: OnProgress, budget: float, callbacks: bool
) -> Diagnosis:
    context = RunContext(options, on_progress)
    search = _Search(context, budget)
    with context.running():
        search.find(callbacks)
        search.runner.try_all(search.with_remedies())
        if options.workload.own_callbacks and not callbacks:
            names = ", ".join(f"`{name}`" for name in options.workload.own_callbacks)
            context.notes.append(
                f"Your callbacks did not run: {names}. To examine them too, pass callbacks=True."
            )
    return search.diagnosis()


def first_look(options: RunOptions, on_progress: OnProgress) -> list[Finding] | None:
    """Return the errors that show without any training, or None if it was stopped.

    A failure raises WorkloadError.
    """
    context = RunContext(options, on_progress)
    errors = []
    with context.running():
        if options.workload.capabilities.offers("debug"):
            errors = errors_in(context.ask(ExamineLearning()).hypotheses)
    if context.status == "cancelled":
        return None
    if context.failure:
        raise context.failure.as_error()
    return RemedyRunner(context).findings(errors)


class _Search:
    """What one call of `debug` has found so far. That is kept if it is stopped."""

    def __init__(self, context: RunContext, budget: float) -> None:
        self._context = context
        self._budget = budget
        self.runner = RemedyRunner(context)
        self._hypotheses: list[Hypothesis] = []
        self._watch: WatchResult | None = None
        self._learning: Learning | None = None
        self._memory: MemoryTrend | None = None
        self._unfinished: list[str] = []

    def find(self, callbacks: bool) -> None:
        try:
            self._watch_and_examine()
            if not errors_in(self._hypotheses):
                self._look_for_leaks(callbacks)
        except RunFailed as failed:
            if not failed.failure.finding:
                raise
            self._hypotheses.insert(0, Hypothesis(failed.failure.finding))

    def _watch_and_examine(self) -> None:
        call = WatchTraining(self._budget)
        self._watch = ask_with_progress(self._context, call, "training under watch", 0.4)
        self._hypotheses += self._watch.hypotheses
        errors = errors_in(self._hypotheses)
        if not errors and not self._watch.watched.epochs:
            self._unfinished.append("the rest of the first epoch")
        if not errors or errors[0].may_be_symptom:
            self._examine(self._watch, has_failed=bool(errors))

    def _examine(self, watch: WatchResult, has_failed: bool) -> None:
        context = self._context
        context.report_progress("examining what it learns", 0.5)
        call = ExamineLearning(
            seconds=max(_LEAST_EXAMINING, self._budget),
            step_seconds=watch.step_seconds if watch.watched.steps else 0,
            gradients=tuple(watch.watched.gradients.items()),
            has_diverged=has_failed,
        )
        try:
            report = context.ask(call)
        except RunFailed as failed:
            raise_if_internal(failed.failure)
            context.notes.append(f"What it learns could not be examined. {failed}")
            self._unfinished.append("what it learns")
            return
        context.notes += report.notes
        self._learning = report.learning
        self._unfinished += report.unfinished
        # A fault of the validation split cannot be why the training failed.
        has_error = report.has_cause if has_failed else errors_in(report.hypotheses)
        if has_error:
            self._hypotheses = report.hypotheses
        elif not has_failed:
            self._hypotheses += report.hypotheses

    def _look_for_leaks(self, callbacks: bool) -> None:
        call = FindLeaks(callbacks, min(_LEAK_ROOM, memory.spare() // 2), *_LEAK_SECONDS)
        leaks = ask_with_progress(self._context, call, "looking for leaks", 0.9)
        self._hypotheses += leaks.hypotheses
        self._hypotheses.sort(key=lambda each: each.finding.severity != "error")
        self._context.notes += leaks.notes
        self._memory = leaks.trend
        if leaks.trend is None:
            self._unfinished.append("leaks")

    def with_remedies(self) -> list[Hypothesis]:
        """Return the hypotheses. Where a rule gave no remedy, that is its `fix` or its advice."""
        completed = []
        for each in self._hypotheses:
            usual = TrainedFix(self._budget) if each.finding.fix else SourcePatch()
            completed.append(replace(each, remedy=each.remedy or usual))
        return completed

    def diagnosis(self) -> Diagnosis:
        learning = self._learning
        if learning:  # the patched script's curve takes the place of the copy's
            patched = self.runner.curves
            curves = {label: patched.get(label, curve) for label, curve in learning.curves.items()}
            learning = replace(learning, curves=curves)
        diagnosis = Diagnosis(
            **self._context.answer(),
            kind="debug",
            findings=self.runner.findings(self.with_remedies()),
            watched=self._watch.watched if self._watch else None,
            memory=self._memory,
            learning=learning,
            unfinished=self._unfinished,
        )
        object.__setattr__(diagnosis, "_batch", self._watch.batch if self._watch else None)
        return diagnosis
