"""What runs on which device?"""

from workbench.questions.placement.record import Placement
from workbench.results.registry import RecordView, register


def _view() -> RecordView:
    from workbench.questions.placement.view import VIEW

    return VIEW


register("placement", Placement, _view)
