"""What is wrong? Watch training for its first fault; if it has none, examine what it learns, and look for a leak."""

import functools
from dataclasses import replace

from workbench.config import Config, changed
from workbench.config.values import duration, read_argument
from workbench.measure.arguments import TIMEOUT, read_options, with_callbacks, without_cluster
from workbench.measure.client import RunFailed
from workbench.measure.context import RunContext
from workbench.measure.internal_errors import raise_if_internal
from workbench.measure.options import OnProgress, RunOptions, Task, WorkloadInfo
from workbench.questions.debug.calls import (
    ExamineLearning,
    FindLeaks,
    Proposal,
    WatchResult,
    WatchTraining,
)
from workbench.questions.debug.record import Diagnosis, Learning, MemoryTrend
from workbench.questions.debug.remedies import RemedyRunner, as_advice, ask
from workbench.results.finding import Finding
from workbench.runner import memory

DEBUG_BUDGET = 20.0
_LEAK_ROOM = 3_000_000_000
_LEAST_EXAMINING = 8.0  # seconds
_REWRITES = ("precompute", "trim_padding", "vectorize", "processes")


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
    if rewrites := [name for name in _REWRITES if getattr(options.config, name)]:
        plain = changed(options.config, **dict.fromkeys(rewrites))
        options = replace(
            options,
            config=plain,
            notes=[*options.notes, f"It ran without {' and '.join(rewrites)}."],
        )
    return Task(
        options,
        functools.partial(
            debug, budget=read_argument("budget", duration, budget), callbacks=callbacks
        ),
    )


def debug(
    options: RunOptions, on_progress: OnProgress, budget: float, callbacks: bool
) -> Diagnosis:
    context = RunContext(options, on_progress)
    search = _Search(context, budget)
    with context.running():
        try:
            search.find(callbacks)
        except RunFailed as failed:
            if not failed.failure.finding:
                raise
            search.proposals.insert(0, Proposal(failed.failure.finding))
        search.try_remedies()
        if not callbacks and (
            names := ", ".join(f"`{name}`" for name in options.workload.own_callbacks)
        ):
            context.notes.append(
                f"Your callbacks did not run: {names}. To examine them too, pass callbacks=True."
            )
    return search.diagnosis()


class _Search:
    """What one call of `debug` has found so far. That is kept if it is stopped."""

    def __init__(self, context: RunContext, budget: float) -> None:
        self._context, self._budget = context, budget
        self._examining = max(_LEAST_EXAMINING, budget)
        self.proposals: list[Proposal] = []
        self._tried: list[Finding] = []  # of the first proposals
        self._watch: WatchResult | None = None
        self._learning: Learning | None = None
        self._memory: MemoryTrend | None = None
        self._unfinished: list[str] = []

    def _errors(self) -> list[Finding]:
        return [each.finding for each in self.proposals if each.finding.severity == "error"]

    def find(self, callbacks: bool) -> None:
        self._watch = ask(self._context, WatchTraining(self._budget), "training under watch", 0.4)
        self.proposals += map(Proposal, self._watch.findings)
        errors = self._errors()
        if not errors and not self._watch.watched.epochs:
            self._unfinished.append("the rest of the first epoch")
        if not errors or _may_be_a_symptom(errors[0]):
            self._examine(self._watch, has_failed=bool(errors))
        if not self._errors():
            self._look_for_leaks(callbacks)

    def _examine(self, watch: WatchResult, has_failed: bool) -> None:
        context, step_seconds = self._context, watch.step_seconds if watch.watched.steps else 0
        call = ExamineLearning(
            self._examining, step_seconds, tuple(watch.watched.gradients.items()), has_failed
        )
        context.report_progress("examining what it learns", 0.5)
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
        causes = [each.finding for each in report.proposals if each.finding.severity == "error"]
        if causes and not (has_failed and causes[0].kind.startswith("split")):
            self.proposals = list(report.proposals)
        elif not has_failed:
            self.proposals += report.proposals

    def _look_for_leaks(self, callbacks: bool) -> None:
        room = min(_LEAK_ROOM, memory.spare() // 2)
        leaks = ask(self._context, FindLeaks(callbacks, room), "looking for leaks", 0.9)
        self.proposals += map(Proposal, leaks.findings)
        self.proposals.sort(key=lambda each: each.finding.severity != "error")
        self._context.notes += leaks.notes
        self._memory = leaks.trend
        if leaks.trend is None:
            self._unfinished.append("leaks")

    def try_remedies(self) -> None:
        runner = RemedyRunner(self._context, self._budget, self._examining, self._watch)
        for proposal in self.proposals:
            self._tried.append(runner.finding(proposal))
        if learning := self._learning:
            curves = {
                name: runner.curves.get(name, curve) for name, curve in learning.curves.items()
            }
            self._learning = replace(learning, curves=curves)

    def diagnosis(self) -> Diagnosis:
        watch = self._watch
        diagnosis = Diagnosis(
            **self._context.answer(),
            kind="debug",
            findings=[*self._tried, *map(as_advice, self.proposals[len(self._tried) :])],
            watched=watch.watched if watch else None,
            memory=self._memory,
            learning=self._learning,
            unfinished=self._unfinished,
        )
        object.__setattr__(diagnosis, "_batch", watch and watch.batch)
        return diagnosis


def _may_be_a_symptom(error: Finding) -> bool:
    """A divergence can come from unscaled inputs, and an unknown variable from a missing `compile`."""
    return error.kind == "diverging" or "Unknown variable" in error.message


def first_look(options: RunOptions, on_progress: OnProgress) -> list[Finding] | None:
    """Return the errors that show without any training, or None if it was stopped.

    A failure raises WorkloadError.
    """
    context, proposals = RunContext(options, on_progress), list[Proposal]()
    with context.running():
        if options.workload.capabilities.offers("debug"):
            proposals = context.ask(ExamineLearning()).proposals
    if context.status == "cancelled":
        return None
    if context.failure:
        raise context.failure.as_error()
    return [as_advice(each) for each in proposals if each.finding.severity == "error"]
