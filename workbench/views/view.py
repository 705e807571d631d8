"""`View`: the forms in which one kind of record is shown."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from matplotlib.figure import Figure
from pandas import DataFrame

from workbench.results.answer import Answer
from workbench.results.base import Result
from workbench.results.files import check_writable, report_ending, write_atomically
from workbench.results.registry import find_view
from workbench.results.results_file import Results, entries_of
from workbench.views import canvas, exports, outputs, pages, text, warned, wording
from workbench.views.quiz import QuizItem
from workbench.views.report import Rendered, Report
from workbench.views.section import Section, without_repeats

A = TypeVar("A", bound=Answer)
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True, kw_only=True)
class View:
    """The functions that show one kind of record. Each takes the record as its first argument."""

    frame: Callable[[Any], DataFrame]
    figure: Callable[[Any], Figure]
    text: Callable[[Any], str]
    # For pages and reports; the second argument is stamped under plots.
    parts: Callable[[Any, str], list[Rendered]]
    title: Callable[[Any], str] = lambda record: type(record).__name__
    # No prompt or order of choices may give the answer away.
    quiz: Callable[[Any], list[QuizItem]] = lambda _: []
    report: Callable[[Any], Report] | None = None  # for a record that has a `report` method
    csv: Callable[[Any], list[dict[Any, Any]]] | None = None  # by default the rows of `frame`
    # All results of its kind are shown as one, so its functions also take `Results`.
    merges: bool = False

    def csv_rows(self, record: Any) -> list[dict[Any, Any]]:
        if self.csv:
            return self.csv(record)
        return list(self.frame(record).astype(object).to_dict("records"))

    def for_terminal(self, record: Any) -> str:
        # A name or an error could hold terminal escape codes.
        return _CONTROL.sub(" ", self.text(record))

    def for_notebook(self, record: Any) -> str:
        answers = [pages.render("answer", part) for part in self.parts(record, "")]
        return pages.render("style") + "".join(answers)

    def display(self, record: Any) -> None:
        parts = [part.without(warned.shown_in_this_cell()) for part in self.parts(record, "")]
        outputs.show(parts, self.for_terminal(record))

    def write_report(self, record: Any, path: str | os.PathLike[str]) -> Path:
        assert self.report
        target = check_writable(path)
        ending = report_ending(path)
        if ending == ".csv":
            return write_atomically(target, exports.csv(self.csv_rows(record)))
        if ending != ".md":
            return write_atomically(target, pages.report(self.report(record)))
        folder = target.with_name(f"{target.stem}-images")
        markdown, images = exports.markdown(self.report(record), folder.name)
        for name, image in images.items():
            folder.mkdir(exist_ok=True)
            (folder / name).write_bytes(image)
        return write_atomically(target, markdown)


def answer_view(
    section: Callable[[A], Section],
    figure: Callable[[A], Figure],
    frame: Callable[[A], DataFrame],
    quiz: Callable[[A], list[QuizItem]] = lambda _: [],
) -> View:
    """Return the view of most questions.

    Its one Section serves the notebook, the panel, the terminal and reports alike.
    """

    def with_notes(record: A) -> Section:
        shown = section(record)
        return without_repeats(replace(shown, notes=[*shown.notes, *record.notes]), record.warnings)

    def as_text(record: A) -> str:
        return text.section(with_notes(record), wording.examined(record), record.warnings)

    def parts(record: A, stamp: str) -> list[Rendered]:
        shown = with_notes(record)
        image = canvas.png(figure(record), stamp=stamp) if shown.picture else b""
        return [Rendered(shown, wording.examined(record), image, record.warnings, record)]

    return View(
        frame=frame,
        figure=figure,
        text=as_text,
        parts=parts,
        title=lambda record: section(record).title,
        quiz=quiz,
    )


def view_of(record: object) -> View:
    view = find_view(record)
    assert isinstance(view, View)
    return view


def results_in(record: Result | Results) -> list[Result]:
    return entries_of(record) if isinstance(record, Results) else [record]
