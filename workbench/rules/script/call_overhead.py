"""Calls of Keras that take longer to set up than to compute."""

from collections.abc import Iterator

from workbench.config import Config
from workbench.config.tuning import PREDICT_BATCH
from workbench.dry_run.record import ON_BATCH
from workbench.protocol.rules import Hypothesis, hypothesis, in_brackets
from workbench.questions.timeline.evidence import ScriptEdit, ScriptTimings
from workbench.results.finding_kinds import FindingKind
from workbench.views.wording import milliseconds

CALL_OVERHEAD = FindingKind("call_overhead", "the overhead of many small calls")
_TRIFLE = 0.02  # of the script
_MANY_STEPS = 50  # in a call
_QUICK_STEP = 0.02  # seconds; a longer step is mostly the model's own work


@ScriptTimings.rule(order=10)
def many_small_calls(timings: ScriptTimings) -> Iterator[Hypothesis]:
    timed = timings.timed
    small = [at for at in timings.places(*ON_BATCH) if timed.has_small_calls(at)]
    severity = timings.severity(sum(timed.amounts[at].seconds for at in small))
    if not severity:
        return
    # A call on a few batches needs no pipeline either, once they are one.
    are_single = all(map(timed.is_on_one_batch, small))
    size = None if are_single else PREDICT_BATCH
    remedy = ScriptEdit(timed, Config(direct_calls=True, predict_batch_size=size))
    for at in small:
        amounts = timed.amounts[at]
        if amounts.seconds < _TRIFLE * timed.own_seconds:
            continue
        batches = "one batch" if timed.is_on_one_batch(at) else "a few batches"
        each = milliseconds((amounts.seconds - amounts.tracing) / amounts.calls)
        direct = ON_BATCH[at.method]
        yield hypothesis(
            CALL_OVERHEAD,
            at.method,
            at.line,
            f"`{at.method}`{in_brackets(at.line)} runs {amounts.calls:,.0f} times on {batches}, and"
            f" takes {timings.cost(amounts.seconds)}. Keras builds a pipeline for each call, so one"
            f" takes {each}. `{direct}` needs none.",
            remedy,
            severity=severity,
            seconds=amounts.seconds,
            change=f"model.{direct}(...)  # in the place of model.{at.method}(...)",
        )


@ScriptTimings.rule(order=20)
def many_small_steps(timings: ScriptTimings) -> Iterator[Hypothesis]:
    timed = timings.timed
    remedy = ScriptEdit(timed, Config(predict_batch_size=PREDICT_BATCH))
    for at in timings.places("predict", "evaluate"):
        amounts = timed.amounts[at]
        stepping = amounts.seconds - amounts.tracing
        severity = timings.severity(stepping)
        is_many = amounts.steps >= _MANY_STEPS * amounts.calls
        if not (severity and is_many and stepping < _QUICK_STEP * amounts.steps):
            continue
        yield hypothesis(
            CALL_OVERHEAD,
            at.method,
            at.line,
            f"`{at.method}`{in_brackets(at.line)} takes {timings.cost(amounts.seconds)}, in"
            f" {amounts.steps:,.0f} steps of {milliseconds(stepping / amounts.steps)}. Python"
            " launches each step, and larger batches need fewer.",
            remedy,
            severity=severity,
            seconds=amounts.seconds,
            change=f"model.{at.method}(..., batch_size={PREDICT_BATCH})",
        )
