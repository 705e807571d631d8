"""A bug of ours in a part of a question fails the whole question, and never becomes a note."""

from workbench.measure.client import RunFailed
from workbench.protocol.messages import Failure
from workbench.results.answer import Answer
from workbench.results.trial import Trial


def raise_if_internal(*outcomes: Failure | Answer | Trial) -> None:
    for outcome in outcomes:
        if outcome.is_internal_error:
            raise RunFailed(
                Failure("failed", outcome.message, details=outcome.details, is_internal_error=True)
            )
