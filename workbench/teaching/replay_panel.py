"""`Replay`: saved results, one at a time, each hidden until a class has guessed.

It measures nothing.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from workbench.panel.elements import button, close_widgets, dropdown, note, row
from workbench.panel.places import Places
from workbench.panel.static_fallback import StaticFallback
from workbench.questions.compare.record import Comparison
from workbench.results.base import Result
from workbench.teaching.machines import Recording, SideBySide, Sources, read_recordings
from workbench.views import wording
from workbench.views.pages import render
from workbench.views.quiz import QuizItem
from workbench.views.report import Rendered
from workbench.views.view import view_of

_MOST_PLOTS = 22  # each takes two outputs, and JupyterLab folds away those after the 50th
_places = Places["Replay"]()


@dataclass
class _Slide:
    title: str
    origin: str
    result: Result | SideBySide
    hidden: bool
    guesses: dict[int, str | None] = field(default_factory=dict)

    @functools.cached_property
    def parts(self) -> list[Rendered]:
        """The answer. Use it only once it is revealed: the browser must not hold a hidden one."""
        is_of_several = isinstance(self.result, SideBySide)
        stamp = "Recorded on the machines named below." if is_of_several else self.origin
        return view_of(self.result).parts(self.result, stamp)


def _slides(recordings: list[Recording], hidden: bool) -> list[_Slide]:
    slides = []
    for recording in recordings:
        suffix = f" ({recording.name})" if len(recordings) > 1 else ""
        guessable = [
            result
            for result in recording.results
            if not isinstance(result, Comparison) or result.trials
        ]
        for result in guessable or recording.results[-1:]:
            title = f"{view_of(result).title(result)}: {result.snapshot.name}{suffix}"
            origin = f"Recorded on {wording.hardware(recording.machine)}, on {result.started[:10]}."
            slides.append(_Slide(title, origin, result, hidden))
    compared = [recording for recording in recordings if recording.speedups]
    if len(compared) > 1:
        origin = f"Recorded on {len(compared)} machines."
        slides.append(_Slide("All machines side by side", origin, SideBySide(compared), hidden))
    return slides


class Replay:
    def __init__(self, sources: Sources, hidden: bool) -> None:
        self._slides = _slides(read_recordings(sources), hidden)
        self._open()

    def _open(self) -> None:
        self._is_open = True
        self._fallback = StaticFallback(plots=min(len(self._slides), _MOST_PLOTS))
        self._origin = widgets.HTML()
        self._quiz = widgets.VBox()
        self._answer = widgets.HTML()
        options = [
            (f"{index + 1}. {slide.title}", index) for index, slide in enumerate(self._slides)
        ]
        self._picker = dropdown(
            f"Result (of {len(options)})", options=options, layout={"width": "460px"}
        )
        self._picker.observe(lambda _: self._draw(), "value")
        self._reveal = button("Reveal", self._toggle, "Show or hide what was measured", "primary")
        # Previous and Next are never disabled, since that would take the keyboard's focus away.
        back = button("Previous", lambda: self._move(-1), "The result before")
        forward = button("Next", lambda: self._move(1), "The result after")
        self._widget = self._fallback.live(
            self._origin,
            row(self._picker, back, forward),
            self._quiz,
            row(self._reveal),
            self._answer,
        )
        self._widget.add_class("wb-replay")
        self._draw()

    def _close(self) -> None:
        self._is_open = False
        close_widgets(self._widget)

    def _ipython_display_(self) -> None:
        if not self._is_open:
            self._open()
        for replaced in _places.show(self):
            replaced._close()  # noqa: SLF001
        display(self._widget)
        self._fallback.show()

    @property
    def _slide(self) -> _Slide:
        return self._slides[int(self._picker.value)]

    def _move(self, by: int) -> None:
        self._picker.value = (self._picker.value + by) % len(self._slides)

    def _toggle(self) -> None:
        self._slide.hidden = not self._slide.hidden
        self._draw()

    def _draw(self) -> None:
        slide = self._slide
        origin = f"{slide.origin} This is a replay: nothing is measured here."
        self._origin.value = render("verbatim", origin, "origin")
        items = view_of(slide.result).quiz(slide.result)
        old = self._quiz.children
        self._quiz.children = [
            widgets.HTML(render("verbatim", _introduction(slide.result), "sentence")),
            *(_quiz_row(slide, index, item) for index, item in enumerate(items)),
        ]
        close_widgets(*old)
        self._reveal.description = "Reveal" if slide.hidden else "Hide"
        parts = [] if slide.hidden else slide.parts
        self._answer.value = "".join(render("answer", part) for part in parts)
        self._update_fallback()

    def _update_fallback(self) -> None:
        blocks: list[Rendered | str] = []
        texts = []
        for slide in self._slides:
            if not slide.hidden:
                blocks += [render("verbatim", slide.origin, "origin"), *slide.parts]
                texts.append(f"{slide.origin}\n{slide.result}")
        if hidden := sum(slide.hidden for slide in self._slides):
            words = f"A replay, with {wording.counted(hidden, 'result')} still hidden."
            blocks.append(note(words))
            texts.append(words)
        self._fallback.update(blocks, "\n\n".join(texts), "Run the cell again.")


def _introduction(result: Result | SideBySide) -> str:
    if isinstance(result, SideBySide):
        return "Which gains hold on every machine?"
    if not isinstance(result, Comparison) or not result.trials:
        return wording.examined(result)
    subject = wording.workload(result.snapshot)
    if own := wording.written(result.baseline.effective):
        subject += f" · {own}"
    return f"{subject}. How does each change compare?"


def _quiz_row(slide: _Slide, index: int, item: QuizItem) -> Any:
    guess = slide.guesses.get(index)
    prompt = widgets.HTML(render("verbatim", item.prompt, "prompt"), layout={"width": "280px"})
    layout = {"flex": "1 1 260px"}
    if not slide.hidden:
        mark = render("verbatim", item.mark(guess), "mark")
        return row(prompt, widgets.HTML(mark, layout=layout))
    choices = widgets.ToggleButtons(
        options=list(dict.fromkeys(item.choices)),
        value=guess,
        style={"button_width": "auto"},
        layout=layout,
    )
    choices.observe(lambda change: slide.guesses.update({index: change.new}), "value")
    return row(prompt, choices).add_class("wb-quiz-item")
