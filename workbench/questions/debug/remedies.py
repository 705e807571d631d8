"""The one place where `debug` tries a remedy.

It gives a patch that was run, or advice that says it was not.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from statistics import median
from typing import TypeVar

from workbench.capture.workload import Workload
from workbench.config import Config, changed
from workbench.measure.client import RunFailed, start_worker
from workbench.measure.context import RunContext
from workbench.measure.internal_errors import raise_if_internal
from workbench.measure.options import OnProgress
from workbench.protocol.entry_point import EntryPoint
from workbench.protocol.messages import StillRunning
from workbench.protocol.patch import Patch
from workbench.questions.code.record import Code
from workbench.questions.code.run import checked_remedy, code
from workbench.questions.debug.calls import (
    CapturePatched,
    Proposal,
    Retried,
    Retry,
    WatchResult,
    WatchTraining,
)
from workbench.results.finding import Finding
from workbench.results.plurals import counted
from workbench.runner.scratch import new_folder, remove_folder

T = TypeVar("T")
_LEAST_TRIAL_STEPS, _TRIAL_SECONDS = 100, 6.0
_CLIP = 1.0
_NOT_RUN = "This advice was not run."


def ask(
    context: RunContext,
    call: EntryPoint[float | T],
    activity: str,
    until: float,
    config: Config | None = None,
) -> T:
    """Run a call and return its answer.

    Its progress moves the progress bar from where it is to `until`.
    """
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


def as_advice(proposal: Proposal, why_no_patch: str = "") -> Finding:
    """Return the finding without code, and with a fix only if that has trained."""
    finding = proposal.finding
    if finding.fix and proposal.trial:
        return _saying(finding, proposal.trial.sentence)
    on_a_copy = f"It was tried on a copy. {proposal.trial.sentence}" if proposal.trial else ""
    reason = why_no_patch or proposal.obstacle
    no_patch = f"There is no patch, since {reason.rstrip('.')}." if reason else ""
    not_run = "This advice was not run in your code." if proposal.trial else _NOT_RUN
    return _saying(replace(finding, fix=None, change=""), on_a_copy, no_patch, not_run)


def _saying(finding: Finding, *sentences: str) -> Finding:
    return replace(finding, message=" ".join(filter(None, [finding.message, *sentences])))


class RemedyRunner:
    def __init__(
        self, context: RunContext, budget: float, examining: float, watch: WatchResult | None
    ) -> None:
        """`examining` is the seconds that the examination of the code as written had."""
        self._context, self._budget, self._examining, self._watch = (
            context,
            budget,
            examining,
            watch,
        )
        # Of patched scripts, by their remedy's words.
        self.curves: dict[str, list[tuple[int, float]]] = {}

    def finding(self, proposal: Proposal) -> Finding:
        """Try the proposal's remedy, and return its finding with all that was shown."""
        if proposal.finding.kind == "diverging":
            return self._of_divergence(proposal.finding)
        if proposal.finding.fix:
            return self._with_code(
                as_advice(proposal) if proposal.trial else self._with_fix_tried(proposal.finding)
            )
        if proposal.patch is None:
            return as_advice(proposal)
        if script := Workload.open(self._context.workload.folder).script:
            return self._of_script(
                proposal, proposal.patch, CapturePatched(script, proposal.patch.sources)
            )
        assert proposal.trial
        return self._handed_over(proposal, proposal.patch, proposal.trial.sentence)

    def _of_script(self, proposal: Proposal, patch: Patch, capture: CapturePatched) -> Finding:
        """Take a snapshot of the patched script, and put it to the test that the remedy passed on a copy."""
        finding, trial = proposal.finding, proposal.trial
        self._context.report_progress("running the patched script")
        call = Retry(
            self._examining, finding.kind, finding.name, trial.expectation if trial else None
        )
        try:
            with self._snapshot_of(capture) as patched:
                retried: Retried = patched.ask(call)
        except RunFailed as failed:
            raise_if_internal(failed.failure)
            return as_advice(proposal, f"the edited script failed. {failed}")
        if retried.problem:
            return as_advice(proposal, f"in the edited script {retried.problem}")
        if not (trial and retried.outcome):
            return self._handed_over(
                proposal, patch, "With the patch, the fault is no longer found."
            )
        if not trial.expectation.is_met_by(retried.outcome):
            figures = trial.expectation.figures(retried.outcome)
            return as_advice(proposal, f"the edited script was not clearly better ({figures})")
        self.curves[f"with {trial.words}"] = retried.outcome.curve
        return self._handed_over(
            proposal, patch, trial.expectation.sentence("the patch", retried.outcome)
        )

    @contextlib.contextmanager
    def _snapshot_of(self, call: CapturePatched) -> Iterator[RunContext]:
        context, folder = self._context, new_folder("snapshot-")

        def take() -> None:
            with contextlib.closing(
                start_worker(call, folder, Config(), context.options.limits)
            ) as client:
                while isinstance(client.receive(), StillRunning):
                    context.stop_if_cancelled()

        try:
            context.with_room(take)
            yield RunContext(
                context.changed(workload=replace(context.workload, folder=folder)), self._progress()
            )
        finally:
            remove_folder(folder)

    def _handed_over(self, proposal: Proposal, patch: Patch, shown: str) -> Finding:
        checked = self._last_check(patch)
        if checked.status != "ok":
            return as_advice(
                proposal, checked.refusal or f"its last check did not finish. {checked.message}"
            )
        return _saying(replace(proposal.finding, change=checked.text, is_checked=True), shown)

    def _last_check(self, patch: Patch) -> Code:
        return self._nested(
            checked_remedy(self._context.changed(config=Config()), self._progress(), patch)
        )

    def _nested(self, written: Code) -> Code:
        self._context.stop_if_cancelled()
        raise_if_internal(written)
        return written

    def _progress(self) -> OnProgress:
        return self._context.within("checking the patch", (self._context.done + 1) / 2)

    def _with_code(self, finding: Finding) -> Finding:
        """Add the patch that applies the finding's fix."""
        if finding.fix is None:
            return finding
        written = self._nested(
            code(self._context.changed(config=finding.fix), self._progress(), None)
        )
        return self._with_patch(finding, written)

    def _with_patch(self, finding: Finding, written: Code) -> Finding:
        if written.status != "ok":
            return _saying(finding, written.message)
        patch = written.text
        assert isinstance(patch, Patch)
        if patch.needs_a_hand or not patch.changes_something:
            return finding
        return replace(finding, change=patch, is_checked=True)

    def _trained(self, call: WatchTraining, config: Config | None) -> WatchResult:
        return ask(self._context, call, "trying a remedy", (self._context.done + 1) / 2, config)

    def _got_past(self, trial: WatchResult, step: int) -> bool:
        return trial.watched.steps > step or trial.watched.epochs >= (
            self._context.workload.epochs or 1
        )

    def _with_fix_tried(self, finding: Finding) -> Finding:
        """Train under the finding's fix, beyond the faulty step.

        A fix that does not work is not offered.
        """
        assert finding.fix
        examined, fault = self._context.options.config, finding.step or 0
        differing = {
            name: value
            for name, value in finding.fix.to_dict().items()
            if value != getattr(examined, name)
        }
        knobs = (
            ", ".join(f"{name}={value!r}".replace("'", '"') for name, value in differing.items())
            or "that knob"
        )
        call = WatchTraining(max(self._budget, _TRIAL_SECONDS), max(_LEAST_TRIAL_STEPS, 2 * fault))
        try:
            trial = self._trained(call, finding.fix)
            problem = next(
                (found.message for found in trial.findings if found.severity == "error"), ""
            )
        except RunFailed as failed:
            raise_if_internal(failed.failure)
            problem = failed.failure.message
        if problem:
            other = "" if finding.message.startswith(problem) else problem
            return _saying(replace(finding, fix=None), f"With {knobs} it fails too.", other)
        if not self._got_past(trial, fault):
            return _saying(
                replace(finding, fix=None), f"The budget was too short to try {knobs}.", _NOT_RUN
            )
        return _saying(
            finding, f"With {knobs} it trained for {counted(trial.watched.steps, 'step')}."
        )

    def _of_divergence(self, finding: Finding) -> Finding:
        """Try lower learning rates until one works, and then gradient clipping.

        The patch is of the first that did.
        """
        context, watch = self._context, self._watch
        assert watch
        if "learning_rate" in context.workload.unavailable:
            return _saying(finding, "Lower the learning rate, or clip the gradients.", _NOT_RUN)
        finding = self._with_lower_rate(finding, watch)
        clipped, works = self._against_divergence(watch, clip=_CLIP)
        outcome = {
            True: "worked",
            False: "did not help",
            None: "was not run for long enough to tell",
        }[works]
        finding = _saying(finding, f"Clipping with global_clipnorm={_CLIP:g} {outcome}.")
        if finding.fix:
            return self._with_code(finding)
        if works and clipped.patch:
            return self._with_patch(finding, self._last_check(clipped.patch))
        return finding if works else _saying(finding, "Scale the inputs and the labels.", _NOT_RUN)

    def _with_lower_rate(self, finding: Finding, watch: WatchResult) -> Finding:
        if not (own := watch.learning_rate):
            return finding
        for rate in (float(f"{own / 10**power:.3g}") for power in range(1, 6)):
            config = changed(self._context.options.config, learning_rate=rate)
            _, works = self._against_divergence(watch, config)
            if works:
                worked = f"A learning rate of {rate:g} in the place of {own:g} worked."
                return _saying(replace(finding, fix=config), worked)
            if works is None:
                return _saying(
                    finding, f"The budget was too short to try a learning rate of {rate:g}."
                )
        return _saying(finding, f"Learning rates down to {rate:g} did not help.")

    def _against_divergence(
        self, watch: WatchResult, config: Config | None = None, clip: float | None = None
    ) -> tuple[WatchResult, bool | None]:
        """Train, and tell whether the loss stays down.

        That is None if the time ended before the step that diverged.
        """
        steps = max(_LEAST_TRIAL_STEPS, 2 * watch.watched.steps)
        seconds = max(
            _TRIAL_SECONDS, min(2 * self._budget, 2 * watch.watched.steps * watch.step_seconds)
        )
        trial = self._trained(WatchTraining(seconds, steps, clip, explains=False), config)
        losses = [loss for _, loss in trial.watched.loss]
        if any(found.severity == "error" for found in trial.findings) or not losses:
            return trial, False
        if median(losses[-20:]) > losses[0] + 0.1 * abs(losses[0]):
            return trial, False
        return trial, self._got_past(trial, watch.watched.steps - 1) or None
