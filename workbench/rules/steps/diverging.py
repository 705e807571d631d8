"""A loss that grows together with the weights.

The kernel imports this file to try the remedy, so it must not need TensorFlow.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from workbench.config import changed
from workbench.measure.context import RunContext
from workbench.protocol.rules import Hypothesis, errors_in, hypothesis
from workbench.questions.debug.calls import WatchResult
from workbench.questions.debug.loss_history import LossHistory
from workbench.questions.debug.retraining import got_past, retrain
from workbench.questions.remedies.run import NOT_RUN, CustomRemedy, RemedyRunner
from workbench.results.finding import Finding, saying
from workbench.results.finding_kinds import FindingKind

DIVERGING = FindingKind("diverging", "a diverging loss", quiz_answer="the learning rate")
_CLIP = 1.0
_OUTCOMES = {True: "worked", False: "did not help", None: "was not run for long enough to tell"}


@LossHistory.rule()
def diverging(history: LossHistory) -> Iterator[Hypothesis]:
    finite = [each for each in history.steps if math.isfinite(each.loss + each.weight_sum)]
    if len(finite) < (8 if history.is_finite else 1):
        return
    losses = [each.loss for each in finite]
    weight_growth = finite[-1].weight_sum / max(history.initial_weight_sum, 1e-30)
    if history.is_finite:
        step = None
        reached = median(losses[-len(losses) // 4 :])
        diverges = weight_growth > 3 and reached > 3 * abs(losses[0]) + 1
        ending = f"in {len(finite)} steps"
    else:
        step = len(history.steps) - 1
        reached = max(losses[-3:])
        diverges = weight_growth >= 100 or (weight_growth > 3 and reached > 10 * abs(losses[0]) + 1)
        ending = f"and is no longer finite at step {step}"
    if not diverges:
        return
    seconds = 2 * min(history.budget, len(history.steps) * history.step_seconds)
    yield hypothesis(
        DIVERGING,
        history.optimizer,
        history.compiled_at,
        f"Training diverges: the loss goes from {losses[0]:.3g} to {reached:.3g} {ending}.",
        _LowerRateOrClipping(history.learning_rate, len(history.steps), seconds),
        step=step,
        may_be_symptom=True,  # of unscaled inputs, for example
    )


@dataclass(frozen=True)
class _LowerRateOrClipping(CustomRemedy):
    """Try lower learning rates until one works, and then clipping. The patch is of the first."""

    rate: float | None
    steps: int  # of the training that diverged
    seconds: float  # for each trial

    def try_out(self, finding: Finding, runner: RemedyRunner) -> Finding:
        context = runner.context
        if "learning_rate" in context.workload.unavailable:
            return saying(finding, "Lower the learning rate, or clip the gradients.", NOT_RUN)
        if self.rate:
            finding = self._with_lower_rate(finding, self.rate, context)
        clipped = retrain(context, None, self.seconds, self.steps, _CLIP, explains=False)
        works = self._stays_down(clipped, context)
        finding = saying(finding, f"Clipping with global_clipnorm={_CLIP:g} {_OUTCOMES[works]}.")
        if finding.fix:
            return runner.with_code(finding)
        if not works:
            return saying(finding, "Scale the inputs and the labels.", NOT_RUN)
        if clipped.patch:
            return runner.with_patch(finding, runner.last_check(clipped.patch))
        return finding

    def _with_lower_rate(self, finding: Finding, own: float, context: RunContext) -> Finding:
        for power in range(1, 6):
            rate = float(f"{own / 10**power:.3g}")
            config = changed(context.options.config, learning_rate=rate)
            trial = retrain(context, config, self.seconds, self.steps, explains=False)
            works = self._stays_down(trial, context)
            if works:
                worked = f"A learning rate of {rate:g} in the place of {own:g} worked."
                return saying(finding, worked, fix=config)
            if works is None:
                return saying(
                    finding, f"The budget was too short to try a learning rate of {rate:g}."
                )
        return saying(finding, f"Learning rates down to {rate:g} did not help.")

    def _stays_down(self, trial: WatchResult, context: RunContext) -> bool | None:
        """Return whether the loss does, or None if the time ended before the step that diverged."""
        losses = [loss for _, loss in trial.watched.loss]
        if errors_in(trial.hypotheses) or not losses:
            return False
        if median(losses[-20:]) > losses[0] + 0.1 * abs(losses[0]):
            return False
        return True if got_past(context, trial, self.steps - 1) else None
