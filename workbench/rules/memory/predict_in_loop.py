"""`predict` called again and again in training, as by a callback."""

from collections.abc import Iterator

from workbench.capture.origins import place
from workbench.protocol.rules import Hypothesis, hypothesis
from workbench.questions.debug.worker.leaks import MemoryWatch, RunCounts
from workbench.results.finding_kinds import FindingKind

PREDICT_IN_LOOP = FindingKind(
    "predict_in_loop", "a call of predict in a loop", "warning", quiz_answer="a leak"
)
_LEAST_CALLS = 5


@MemoryWatch.rule(order=20)
def predict_in_loop(watch: MemoryWatch) -> Iterator[Hypothesis]:
    # A call in each epoch, or in every tenth step, is usual.
    frequent = _at_least(watch.first, watch.steps / 10 + watch.first.epochs)
    if not frequent and watch.latest.by_epoch:  # the search for a leak has run many short epochs
        frequent = _at_least(watch.latest, _LEAST_CALLS * watch.latest.epochs)
    for where, count in frequent:
        message = (
            f"predict is called in a loop ({place(*where)}): {count} times here. Each call sets up"
            " a pipeline anew, which costs time and can keep memory. Use predict_on_batch, or"
            " predict all at once."
        )
        yield hypothesis(PREDICT_IN_LOOP, "predict", where, message)


def _at_least(run: RunCounts, calls: float) -> list[tuple[tuple[str, int], int]]:
    least = max(_LEAST_CALLS, calls)
    return [(where, count) for where, count in run.predict_calls.most_common() if count >= least]
