"""A module for each kind of answer, each with the same three functions."""

from typing import Any, Protocol

from matplotlib.figure import Figure
from pandas import DataFrame

from workbench.questions.capacity import view as capacity
from workbench.questions.check import view as check
from workbench.questions.code import view as code
from workbench.questions.compress import view as compression
from workbench.questions.debug import view as debug
from workbench.questions.diagnose import view as diagnosis
from workbench.questions.fit import view as training
from workbench.questions.placement import view as placement
from workbench.questions.profile import view as profile
from workbench.questions.scale import view as scaling
from workbench.questions.tune import view as tuning
from workbench.results.answer import Answer
from workbench.views.section import Section


class View(Protocol):
    def section(self, record: Any, /) -> Section: ...

    def figure(self, record: Any, /) -> Figure: ...

    def frame(self, record: Any, /) -> DataFrame: ...


_VIEWS: dict[str, View] = {
    "capacity": capacity,
    "check": check,
    "code": code,
    "compression": compression,
    "debug": debug,
    "diagnosis": diagnosis,
    "placement": placement,
    "profile": profile,
    "scaling": scaling,
    "training": training,
    "tuning": tuning,
}


def view_of(record: Answer) -> View:
    return _VIEWS[vars(record)["kind"]]
