"""An exception about tensors of different types."""

from collections.abc import Iterator

from workbench.config import changed
from workbench.protocol.rules import Hypothesis
from workbench.results.finding_kinds import FindingKind
from workbench.worker.explain import RaisedError

DTYPE_MISMATCH = FindingKind("dtype_mismatch", "types that do not match", quiz_answer="the graph")
_PATTERN = (
    r"does not match type|expected to be a \w+ tensor|requested dtype|[Ii]ncompatible type"
    r"|same dtype|Cast \w+ to|has DataType|of dtype|Invalid dtype"
    r"|Expected \w+ passed to parameter|[Ee]xpected (float|int)\d+"
)


@RaisedError.rule(order=30)
def dtype_mismatch(raised: RaisedError) -> Iterator[Hypothesis]:
    if not raised.says(_PATTERN):
        return
    if raised.says("float16|half"):
        advice = "Under mixed precision, cast constants to the layer's compute_dtype."
        yield raised.explained(
            DTYPE_MISMATCH, advice, fix=changed(raised.config, precision="float32")
        )
    else:
        advice = (
            "Cast one of them with keras.ops.cast, or give the data the type that the model takes."
        )
        yield raised.explained(DTYPE_MISMATCH, advice)
