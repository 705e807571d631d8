"""`View`: the forms in which one kind of record is shown."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

from matplotlib.figure import Figure
from pandas import DataFrame

from workbench.results.answer import Answer
from workbench.results.base import Result
from workbench.results.files import check_writable, report_ending, write_atomically
from workbench.results.registry import find_view
from workbench.results.results_file import Results
from workbench.views import canvas, exports, pages, text, wording
from workbench.views.quiz import QuizItem
from workbench.views.report import Part, Report
from workbench.views.section import Section

A = TypeVar("A", bound=Answer)
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


class View(ABC):
    merges = False  # True if all results of its kind are shown as one. Its methods then also take `Results`.

    @abstractmethod
    def frame(self, record: Any) -> DataFrame: ...
    @abstractmethod
    def figure(self, record: Any) -> Figure: ...
    @abstractmethod
    def text(self, record: Any) -> str: ...
    @abstractmethod
    def html(self, record: Any) -> str: ...

    def title(self, record: Any) -> str:
        return type(record).__name__

    def parts(self, record: Any, stamp: str = "") -> list[Part]:
        """Its parts of a report or a replay. `stamp` is written into each picture."""
        return []

    def quiz(self, record: Any) -> list[QuizItem]:
        """What a class can guess about it. No prompt, and no order of choices, may give the answer away."""
        return []

    def report(self, record: Any) -> Report:
        return Report(self.title(record), self.parts(record), [])

    def csv_rows(self, record: Any) -> list[dict[Any, Any]]:
        return list(self.frame(record).astype(object).to_dict("records"))

    def for_terminal(self, record: Any) -> str:
        return _CONTROL.sub(" ", self.text(record))  # a name or an error must not steer the terminal

    def for_notebook(self, record: Any) -> str:
        return pages.render("output", self.html(record), self.for_terminal(record))

    def write_report(self, record: Any, path: str | os.PathLike[str]) -> Path:
        target, ending = check_writable(path), report_ending(path)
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


class AnswerView(View, Generic[A]):
    """The view of most questions. Its one Section serves the notebook, the panel, the terminal and reports alike."""

    def __init__(
        self,
        section: Callable[[A], Section],
        figure: Callable[[A], Figure],
        frame: Callable[[A], DataFrame],
        quiz: Callable[[A], list[QuizItem]] = lambda _: [],
    ) -> None:
        self._section, self._figure, self._frame, self._quiz = section, figure, frame, quiz

    def frame(self, record: A) -> DataFrame:
        return self._frame(record)

    def figure(self, record: A) -> Figure:
        return self._figure(record)

    def quiz(self, record: A) -> list[QuizItem]:
        return self._quiz(record)

    def title(self, record: A) -> str:
        return self._section(record).title

    def text(self, record: A) -> str:
        notes = [*record.notes, *(f"Warning: {warning}" for warning in record.warnings)]
        return text.section(self._section(record), wording.examined(record), notes)

    def html(self, record: A) -> str:
        return pages.render("answer", *self.parts(record))

    def parts(self, record: A, stamp: str = "") -> list[Part]:
        section = self._section(record)
        image = canvas.png(self._figure(record), stamp=stamp) if section.picture else b""
        return [Part(section, wording.examined(record), image, [*section.notes, *record.notes], record.warnings)]


def view_of(record: object) -> View:
    view = find_view(record)
    assert isinstance(view, View)
    return view


def results_in(record: Result | Results) -> list[Result]:
    return [*record.results, *record.code] if isinstance(record, Results) else [record]
