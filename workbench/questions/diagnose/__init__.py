"""Why is it slow?"""

from workbench.questions.diagnose.record import Diagnosis
from workbench.results.registry import RecordView, register


def _view() -> RecordView:
    from workbench.questions.diagnose.view import VIEW

    return VIEW


register("diagnosis", Diagnosis, _view)
