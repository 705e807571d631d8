"""Try a finding's `fix` by training under it, beyond the step that failed."""

from dataclasses import dataclass
from typing import TypeVar

from workbench.config import Config
from workbench.measure.client import RunFailed
from workbench.measure.context import RunContext
from workbench.measure.internal_errors import raise_if_internal
from workbench.protocol.entry_point import EntryPoint
from workbench.protocol.rules import errors_in
from workbench.questions.debug.calls import WatchResult, WatchTraining
from workbench.questions.remedies.run import NOT_RUN, CustomRemedy, RemedyRunner
from workbench.results.finding import Finding, saying
from workbench.results.plurals import counted

T = TypeVar("T")
_LEAST_STEPS = 100
_LEAST_SECONDS = 6.0


def ask_with_progress(
    context: RunContext,
    call: EntryPoint[float | T],
    activity: str,
    until: float,
    config: Config | None = None,
) -> T:
    """Return the call's answer. Its progress moves the progress bar from where it is to `until`."""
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


def retrain(
    context: RunContext,
    config: Config | None,
    seconds: float,
    failed_steps: int,
    clip: float | None = None,
    explains: bool = True,
) -> WatchResult:
    """Watch a new training for twice the steps of the one that failed, if the time allows."""
    steps = max(_LEAST_STEPS, 2 * failed_steps)
    call = WatchTraining(max(_LEAST_SECONDS, seconds), steps, clip, explains)
    return ask_with_progress(context, call, "trying a remedy", (context.done + 1) / 2, config)


def got_past(context: RunContext, trial: WatchResult, step: int) -> bool:
    """Return whether the training went beyond this step, or to its end."""
    return trial.watched.steps > step or trial.watched.epochs >= (context.workload.epochs or 1)


@dataclass(frozen=True)
class TrainedFix(CustomRemedy):
    """The finding's own `fix`, which is withdrawn unless the model trains under it."""

    budget: float

    def try_out(self, finding: Finding, runner: RemedyRunner) -> Finding:
        assert finding.fix
        context = runner.context
        knobs = runner.named(finding.fix)
        failed_step = finding.step or 0
        try:
            trial = retrain(context, finding.fix, self.budget, failed_step)
            problems = [error.finding.message for error in errors_in(trial.hypotheses)]
        except RunFailed as failed:
            raise_if_internal(failed.failure)
            problems = [failed.failure.message]
        if problems:
            news = "" if finding.message.startswith(problems[0]) else problems[0]
            return saying(finding, f"With {knobs} it fails too.", news, fix=None)
        if not got_past(context, trial, failed_step):
            return saying(finding, f"The budget was too short to try {knobs}.", NOT_RUN, fix=None)
        steps = counted(trial.watched.steps, "step")
        return runner.with_code(saying(finding, f"With {knobs} it trained for {steps}."))
