"""What is wrong? Watch training for its first fault; if it has none, examine what it learns, and look for a leak."""

import functools
from dataclasses import replace
from statistics import median
from typing import TypeVar

from workbench.config import Config, changed
from workbench.config.values import duration, read_argument
from workbench.measure.arguments import TIMEOUT, read_options, with_callbacks, without_cluster
from workbench.measure.client import RunFailed
from workbench.measure.context import RunContext
from workbench.measure.options import OnProgress, RunOptions, Task, WorkloadInfo
from workbench.protocol.entry_point import EntryPoint
from workbench.questions.debug.calls import (
    ExamineLearning,
    FindLeaks,
    LeakReport,
    LearningReport,
    WatchResult,
    WatchTraining,
)
from workbench.questions.debug.record import Diagnosis, Learning
from workbench.results.finding import Finding
from workbench.runner import memory

T = TypeVar("T")
DEBUG_BUDGET = 20.0
_LEAK_ROOM = 3_000_000_000
_LEAST_TRIAL_STEPS, _TRIAL_SECONDS = 100, 6.0
_CLIP = 1.0
_LEAST_EXAMINING = 8.0  # seconds
_REWRITES = ("precompute", "trim_padding", "vectorize", "processes")


def debug_task(
    workload: WorkloadInfo,
    config: Config | None,
    budget: object = DEBUG_BUDGET,
    callbacks: bool = False,
    timeout: float = TIMEOUT,
) -> Task[Diagnosis]:
    workload.kind.require("debug")
    options = without_cluster(with_callbacks(read_options(workload, config, timeout), callbacks))
    # Faults are placed in the user's own rows and stages, which these knobs replace.
    if rewrites := [name for name in _REWRITES if getattr(options.config, name)]:
        plain = changed(options.config, **dict.fromkeys(rewrites))
        options = replace(options, config=plain, notes=[*options.notes, f"It ran without {' and '.join(rewrites)}."])
    return Task(
        options, functools.partial(debug, budget=read_argument("budget", duration, budget), callbacks=callbacks)
    )


def debug(options: RunOptions, on_progress: OnProgress, budget: float, callbacks: bool) -> Diagnosis:
    context = RunContext(options, on_progress)
    findings: list[Finding] = []
    watch: WatchResult | None = None
    leaks: LeakReport | None = None
    learning: Learning | None = None
    tried: list[Finding] = []  # their fixes have trained already
    with context.running():
        try:
            watch = _ask(context, WatchTraining(budget), "training under watch", 0.4)
            findings += watch.findings
            if _may_be_a_symptom(findings) and (report := _examine(context, watch, budget)):
                learning, tried = report.learning, report.findings
                causes = [finding for finding in tried if finding.severity == "error"]
                has_error = any(finding.severity == "error" for finding in findings)
                if causes and (not has_error or not causes[0].kind.startswith("split")):
                    findings[:] = tried
                elif not has_error:
                    findings += tried
            if findings and findings[0].kind == "diverging":
                findings[0] = _with_remedies(context, findings[0], watch)
            if not any(finding.severity == "error" for finding in findings):
                room = min(_LEAK_ROOM, memory.spare() // 2)
                leaks = _ask(context, FindLeaks(callbacks, room), "looking for leaks", 1)
                findings[:] = sorted([*findings, *leaks.findings], key=lambda finding: finding.severity != "error")
                context.notes += leaks.notes
        except RunFailed as failed:
            if not failed.failure.finding:
                raise
            findings.insert(0, failed.failure.finding)
        for place, finding in enumerate(findings):
            if finding.fix and finding.kind != "diverging" and finding not in tried:
                findings[place] = replace(finding, fix=None)  # in case it is stopped now
                findings[place] = _with_fix_tried(context, finding, budget)
        if not callbacks and (names := ", ".join(f"`{name}`" for name in options.workload.own_callbacks)):
            context.notes.append(f"Your callbacks did not run: {names}. To examine them too, pass callbacks=True.")
    watched = watch.watched if watch else None
    trend = leaks.trend if leaks else None
    diagnosis = Diagnosis(
        **context.answer(), kind="debug", findings=findings, watched=watched, memory=trend, learning=learning
    )
    object.__setattr__(diagnosis, "_batch", watch and watch.batch)
    return diagnosis


def _may_be_a_symptom(findings: list[Finding]) -> bool:
    """Of the errors, a divergence can come from unscaled inputs, and an unknown variable from a missing `compile`."""
    errors = [finding for finding in findings if finding.severity == "error"]
    return not errors or errors[0].kind == "diverging" or "Unknown variable" in errors[0].message


def _examine(context: RunContext, watch: WatchResult, budget: float) -> LearningReport | None:
    has_failed = any(finding.severity == "error" for finding in watch.findings)
    gradients, seconds = tuple(watch.watched.gradients.items()), max(_LEAST_EXAMINING, budget)
    call = ExamineLearning(seconds, watch.step_seconds if watch.watched.steps else 0, gradients, has_failed)
    context.report_progress("examining what it learns", 0.5)
    try:
        report = context.ask(call)
    except RunFailed as failed:
        context.notes.append(f"What it learns could not be examined. {failed}")
        return None
    context.notes += report.notes
    return report


def first_look(options: RunOptions, on_progress: OnProgress) -> list[Finding] | None:
    """The errors that show without any training. None if it was stopped."""
    context, findings = RunContext(options, on_progress), list[Finding]()
    with context.running():
        findings = [] if "debug" in options.workload.kind.lacks else context.ask(ExamineLearning()).findings
    return None if context.status == "cancelled" else [finding for finding in findings if finding.severity == "error"]


def _ask(
    context: RunContext, call: EntryPoint[float | T], activity: str, until: float, config: Config | None = None
) -> T:
    """Run a call and return its answer. Its progress moves the progress bar from where it is to `until`."""
    start = context.done

    def attempt() -> T:
        client = context.start(call, config)
        context.report_progress(activity)
        while isinstance(reply := client.receive(), float):
            context.report_progress(activity, start + (until - start) * reply)
            context.stop_if_cancelled()
        client.close()
        context.report_progress(activity, until)
        return reply

    return context.with_room(attempt)


def _with_fix_tried(context: RunContext, finding: Finding, budget: float) -> Finding:
    """Train under the finding's fix, beyond the faulty step. A fix that does not work is not offered."""
    assert finding.fix
    examined, fault = context.options.config, finding.step or 0
    knobs = ", ".join(
        f"{k}={v!r}".replace("'", '"') for k, v in finding.fix.to_dict().items() if v != getattr(examined, k)
    )
    call = WatchTraining(max(budget, _TRIAL_SECONDS), max(_LEAST_TRIAL_STEPS, 2 * fault))
    problem = ""
    try:
        trial = _ask(context, call, "trying the fix", (context.done + 1) / 2, finding.fix)
        problem = next((found.message for found in trial.findings if found.severity == "error"), "")
    except RunFailed as failed:
        problem = failed.failure.message
    if problem:
        other = "" if finding.message.startswith(problem) else f" {problem}"
        return replace(finding, fix=None, message=f"{finding.message} With {knobs or 'that knob'} it fails too.{other}")
    if trial.watched.steps <= fault and trial.watched.epochs < (context.workload.epochs or 1):
        return replace(finding, fix=None, message=f"{finding.message} The budget was too short to try {knobs}.")
    return replace(finding, message=f"{finding.message} With {knobs} it trained for {trial.watched.steps} steps.")


def _with_remedies(context: RunContext, finding: Finding, watch: WatchResult) -> Finding:
    """Try lower learning rates until one works, then try gradient clipping, and add the outcome to the finding."""
    examined, steps = context.options.config, max(_LEAST_TRIAL_STEPS, 2 * watch.watched.steps)

    def works(config: Config | None = None, clip: float | None = None) -> bool:
        call = WatchTraining(_TRIAL_SECONDS, steps, clip, explains=False)
        trial = _ask(context, call, "trying remedies", (context.done + 1) / 2, config)
        losses = [loss for _, loss in trial.watched.loss]
        faulty = any(found.severity == "error" for found in trial.findings)
        return not faulty and bool(losses) and median(losses[-20:]) <= losses[0] + 0.1 * abs(losses[0])

    if "learning_rate" in context.workload.unavailable:
        advice = "Lower the learning rate, or clip the gradients. In a loop of your own, neither was tried."
        return replace(finding, message=f"{finding.message} {advice}")
    sentences, fix = [], None
    rates = [float(f"{watch.learning_rate / 10**power:.3g}") for power in range(1, 6)] if watch.learning_rate else []
    for rate in rates:
        if works(config=(config := changed(examined, learning_rate=rate))):
            fix = config
            sentences.append(f"A learning rate of {rate:g} in the place of {watch.learning_rate:g} worked.")
            break
    if rates and fix is None:
        sentences.append(f"Learning rates down to {rates[-1]:g} did not help; scale the inputs and the labels.")
    clipped = works(clip=_CLIP)
    sentences.append(f"Clipping with global_clipnorm={_CLIP:g} {'worked' if clipped else 'did not help'}.")
    change = f"keras.optimizers.{finding.name}(..., global_clipnorm={_CLIP})" if clipped else ""
    return replace(finding, message=" ".join([finding.message, *sentences]), fix=fix, change=change)
