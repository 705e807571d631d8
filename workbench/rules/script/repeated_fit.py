"""Folds or a search: one line that trains again and again, and traces its step each time."""

from collections.abc import Iterator

from workbench.protocol.rules import Hypothesis, hypothesis, in_brackets
from workbench.questions.timeline.evidence import ScriptTimings
from workbench.results.finding_kinds import FindingKind
from workbench.views.wording import duration

REPEATED_FIT = FindingKind("repeated_fit", "a fit that is repeated", "info")
_LEAST_FITS = 3  # two are more often the stages of one training
_REUSE = """\
start = model.get_weights()  # once, after building and compiling
...
model.set_weights(start)  # before each fit; the optimizer's state must be reset too"""


@ScriptTimings.rule(order=40)
def repeated_fit(timings: ScriptTimings) -> Iterator[Hypothesis]:
    for at in timings.places("fit"):
        amounts = timings.timed.amounts[at]
        if round(amounts.traces) < _LEAST_FITS or not timings.severity(amounts.seconds):
            continue
        each = amounts.tracing / amounts.traces
        message = (
            f"`fit`{in_brackets(at.line)} runs {amounts.calls:,.0f} times, and takes"
            f" {timings.cost(amounts.seconds)}, so a faster step counts {amounts.calls:,.0f} times."
            f" Tracing anew costs {duration(each)} each time, and"
            f" {duration(amounts.tracing)} in all."
        )
        is_much_tracing = timings.severity(amounts.tracing - each) == "warning"
        if is_much_tracing:
            message += " Models of the same layers can share one trace, by being one model."
        yield hypothesis(
            REPEATED_FIT,
            "fit",
            at.line,
            message,
            seconds=amounts.seconds,
            change=_REUSE if is_much_tracing else "",
        )
