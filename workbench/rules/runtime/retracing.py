"""A `tf.function` or a model that is traced again and again."""

from collections.abc import Iterator

from workbench.capture.origins import place
from workbench.protocol.rules import Hypothesis, hypothesis
from workbench.results.finding_kinds import FindingKind
from workbench.worker.retracing import TraceCounts

RETRACING = FindingKind("retracing", "repeated tracing", "warning", quiz_answer="the graph")
_TOO_OFTEN = 8  # a short last batch or a few buckets take fewer


@TraceCounts.rule()
def retracing(traces: TraceCounts) -> Iterator[Hypothesis]:
    for (what, name, where), count in traces.counts.most_common():
        if count < _TOO_OFTEN:
            return
        traced = f"traced {count} times, which costs time and memory each time"
        if what == "new model":
            message = (
                f"The model `{name}` ({place(*where)}) was built and {traced}. Build it once,"
                " outside the loop."
            )
            change = (
                f"# Build `{name}` once: in a callback, in on_train_begin. It shares the weights as"
                " they change."
            )
        elif what == "model":
            message = (
                f"For the call at {place(*where)}, the model `{name}` was {traced}. Compile it"
                " once, and give it inputs of one shape."
            )
            change = ""
        else:
            message = (
                f"The tf.function `{name}` ({place(*where)}) was {traced}. Make it once, outside"
                " any loop, and pass it tensors, not Python values."
            )
            change = (
                f"@tf.function(reduce_retracing=True)  # once; then call {name}(tf.constant(value))"
            )
        yield hypothesis(RETRACING, name, where, message, change=change)
