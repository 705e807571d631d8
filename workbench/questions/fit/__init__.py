"""Train for real, under a setting."""

from workbench.questions.fit.record import Training
from workbench.results.registry import RecordView, register


def _view() -> RecordView:
    from workbench.questions.fit.view import VIEW

    return VIEW


register("training", Training, _view)
