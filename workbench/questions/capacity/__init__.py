"""What takes the memory, and what is the largest batch that fits?"""

from workbench.questions.capacity.record import Capacity
from workbench.results.registry import RecordView, register


def _view() -> RecordView:
    from workbench.questions.capacity.view import VIEW

    return VIEW


register("capacity", Capacity, _view)
