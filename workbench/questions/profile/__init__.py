"""How long does each layer and stage take?"""

from workbench.questions.profile.record import Profile
from workbench.results.registry import RecordView, register


def _view() -> RecordView:
    from workbench.questions.profile.view import VIEW

    return VIEW


register("profile", Profile, _view)
