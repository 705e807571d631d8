"""An exception about labels beyond the outputs. `steps/out_of_range.py` finds the silent cases."""

from collections.abc import Iterator

from workbench.protocol.rules import Hypothesis
from workbench.results.finding_kinds import FindingKind
from workbench.worker.explain import RaisedError

LABEL_RANGE = FindingKind("label_range", "labels out of range", quiz_answer="the data")


@RaisedError.rule(order=10)
def label_range(raised: RaisedError) -> Iterator[Hypothesis]:
    if raised.says("outside the valid range"):
        advice = "Number the classes from 0, and give the model one output for each."
        yield raised.explained(LABEL_RANGE, advice)
