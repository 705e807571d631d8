"""A module for each kind of answer, each with the same three functions."""

from typing import Any, Protocol

from matplotlib.figure import Figure
from pandas import DataFrame

from workbench.records.answer import Answer
from workbench.views.answers import (
    capacity,
    check,
    code,
    compression,
    debug,
    diagnosis,
    placement,
    profile,
    scaling,
    training,
    tuning,
)
from workbench.views.answers.section import Section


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
