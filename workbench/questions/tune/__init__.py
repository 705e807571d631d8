"""Which setting is fastest?"""

from workbench.questions.tune.record import Tuning
from workbench.results.registry import RecordView, register


def _view() -> RecordView:
    from workbench.questions.tune.view import VIEW

    return VIEW


register("tuning", Tuning, _view)
