"""How do the schemes of distribution scale?"""

from workbench.questions.scale.record import Scaling
from workbench.results.registry import RecordView, register


def _view() -> RecordView:
    from workbench.questions.scale.view import VIEW

    return VIEW


register("scaling", Scaling, _view)
