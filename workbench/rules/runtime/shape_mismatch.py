"""An exception about tensors of different shapes."""

from collections.abc import Iterator

from workbench.protocol.rules import Hypothesis
from workbench.results.finding_kinds import FindingKind
from workbench.worker.explain import RaisedError

SHAPE_MISMATCH = FindingKind("shape_mismatch", "shapes that do not match", quiz_answer="the graph")
_ADVICE = {
    r"Cannot (batch|add) tensor": "Resize the examples to one shape, or use padded_batch.",
    r"`?target`? and `?output|`?logits`? and `?labels|labels\.shape|Argument `output` must"
    r"|Received target shape": (
        "Match the labels to the output: a sparse loss takes class numbers, a categorical one"
        " takes one-hot rows."
    ),
    r"[Ii]ncompatible|Dimensions? .*must be|same (shape|rank)|input shape|[Rr]eshape|must be rank"
    r"|expects \d+ input|Shape of tensor|of shape .* where an element of shape": (
        "Make the shape that comes agree with the one that is expected."
    ),
}


@RaisedError.rule(order=40)
def shape_mismatch(raised: RaisedError) -> Iterator[Hypothesis]:
    for pattern, advice in _ADVICE.items():
        if raised.says(pattern):
            yield raised.explained(SHAPE_MISMATCH, advice)
