"""Is a setting faster?"""

from workbench.questions.compare.record import Comparison
from workbench.results.registry import RecordView, register


def _view() -> RecordView:
    from workbench.questions.compare.view import VIEW

    return VIEW


register("comparison", Comparison, _view)
