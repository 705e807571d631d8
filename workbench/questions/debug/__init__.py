"""What causes a NaN, an error or a leak?"""

from workbench.questions.debug.record import Diagnosis
from workbench.results.registry import RecordView, register


def _view() -> RecordView:
    from workbench.questions.debug.view import VIEW

    return VIEW


register("debug", Diagnosis, _view)
