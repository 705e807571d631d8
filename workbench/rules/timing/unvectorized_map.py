"""A map of single examples that does the same, and faster, on whole batches."""

from collections.abc import Iterator

from workbench.protocol.remedies import TimedKnobs
from workbench.protocol.rules import Hypothesis, hypothesis
from workbench.questions.diagnose.evidence import CostlyStage
from workbench.results.finding_kinds import FindingKind

UNVECTORIZED_MAP = FindingKind("unvectorized_map", "a map of single rows")


@CostlyStage.rule(order=20)
def unvectorized_map(costly: CostlyStage) -> Iterator[Hypothesis]:
    stage = costly.cost.stage
    gain = costly.cost.batched_gain
    if gain and gain >= 2:
        yield hypothesis(
            UNVECTORIZED_MAP,
            stage.name,
            stage,
            f"{costly.takes}, one example at a time. On whole batches it does the same {gain:.2g}×"
            " as fast.",
            TimedKnobs([{"vectorize": True}]),
            change=f".batch({costly.cost.calls:.0f}).map({stage.name})",
            severity=costly.severity,
        )
