"""Does a setting still learn?"""

from workbench.questions.check.record import Check
from workbench.results.registry import RecordView, register


def _view() -> RecordView:
    from workbench.questions.check.view import VIEW

    return VIEW


register("check", Check, _view)
