"""The table and the plot of any record."""

from matplotlib.figure import Figure
from pandas import DataFrame

from workbench.questions.compress import view as compression
from workbench.questions.compress.record import Variant
from workbench.results.answer import Answer
from workbench.teaching import machines_view as machines
from workbench.teaching.machines import SideBySide
from workbench.views import frame, plots
from workbench.views.rows import answers_of, comparisons_of, rows_of
from workbench.views.view import view_of


def _answer(record: object) -> Answer | None:
    """A set of results stands for its comparisons; without any, for its latest answer."""
    return None if comparisons_of(record) else next(reversed(answers_of(record)), None)


def frame_of(record: object) -> DataFrame:
    if isinstance(record, SideBySide):
        return machines.frame(record)
    if isinstance(record, Variant):
        return compression.variant_frame([record])
    return view_of(answer).frame(answer) if (answer := _answer(record)) else frame.frame(record)


def figure_of(record: object) -> Figure:
    if isinstance(record, SideBySide):
        return machines.figure(record)
    if isinstance(record, Variant):
        return compression.scatter([record], None, 1, None if record.metric is None else "metric")
    return view_of(answer).figure(answer) if (answer := _answer(record)) else plots.figure(rows_of(record))
