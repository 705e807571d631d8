"""Which lines apply a setting?"""

from workbench.questions.code.record import Code
from workbench.results.registry import RecordView, register


def _view() -> RecordView:
    from workbench.questions.code.view import VIEW

    return VIEW


register("code", Code, _view)
