"""`Replay`: saved results, one at a time, each hidden until a class has guessed.

It measures nothing.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from workbench.panel.controls import button, close_widgets, dropdown, row
from workbench.panel.places import Places
from workbench.panel.static_fallback import StaticFallback
from workbench.questions.compare.record import Comparison
from workbench.results.base import Result
from workbench.teaching.machines import Recording, SideBySide, Source, read_recordings
from workbench.views import pages, wording
from workbench.views.quiz import QuizItem
from workbench.views.report import Rendered
from workbench.views.view import view_of

_MOST_PLOTS = 22  # each takes two outputs, and JupyterLab folds away those after the 50th
_places: "Places[Replay]" = Places()


@dataclass
class _Step:
    title: str
    origin: str
    result: Result | SideBySide
    hidden: bool
    guesses: dict[int, str | None] = field(default_factory=dict)
    # Only once revealed: the browser must not hold a hidden answer.
    parts: list[Rendered] = field(default_factory=list)

    def drawn(self) -> list[Rendered]:
        stamp = (
            "Recorded on the machines named below."
            if isinstance(self.result, SideBySide)
            else self.origin
        )
        self.parts = self.parts or view_of(self.result).parts(self.result, stamp)
        return self.parts


def _steps(recordings: list[Recording], hidden: bool) -> list[_Step]:
    steps = []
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
            steps.append(_Step(title, origin, result, hidden))
    if len(compared := [recording for recording in recordings if recording.speedups]) > 1:
        origin = f"Recorded on {len(compared)} machines."
        steps.append(_Step("All machines side by side", origin, SideBySide(compared), hidden))
    return steps


class Replay:
    def __init__(self, sources: tuple[Source | Mapping[str, Source], ...], hidden: bool) -> None:
        self._steps = _steps(read_recordings(sources), hidden)
        self._open()

    def _open(self) -> None:
        self._is_open = True
        self._fallback = StaticFallback(plots=min(len(self._steps), _MOST_PLOTS))
        self._origin, self._answer, self._quiz = widgets.HTML(), widgets.HTML(), widgets.VBox()
        options = [(f"{index + 1}. {step.title}", index) for index, step in enumerate(self._steps)]
        self._picker = dropdown(
            f"Result (of {len(options)})", options=options, layout={"width": "460px"}
        )
        self._picker.observe(lambda _: self._draw(), "value")
        self._reveal = button("Reveal", self._toggle, "Show or hide what was measured", "primary")
        # Previous and Next are never disabled, since that would take the keyboard's focus away.
        back = button("Previous", lambda: self._move(-1), "The result before")
        forward = button("Next", lambda: self._move(1), "The result after")
        parts = [
            self._origin,
            row([self._picker, back, forward]),
            self._quiz,
            row([self._reveal]),
            self._answer,
        ]
        self._widget = self._fallback.live(parts).add_class("wb-replay")
        self._draw()

    def _close(self) -> None:
        self._is_open = False
        close_widgets([self._widget])

    def _ipython_display_(self) -> None:
        if not self._is_open:
            self._open()
        for replaced in _places.show(self):
            replaced._close()  # noqa: SLF001
        display(self._widget)
        self._fallback.show()

    @property
    def _step(self) -> _Step:
        return self._steps[int(self._picker.value)]

    def _move(self, by: int) -> None:
        self._picker.value = (self._picker.value + by) % len(self._steps)

    def _toggle(self) -> None:
        self._step.hidden = not self._step.hidden
        self._draw()

    def _draw(self) -> None:
        step, old = self._step, self._quiz.children
        origin = f"{step.origin} This is a replay: nothing is measured here."
        self._origin.value = pages.render("verbatim", origin, "origin")
        lines = [
            _quiz_row(step, index, item)
            for index, item in enumerate(view_of(step.result).quiz(step.result))
        ]
        self._quiz.children = [_introduction(step), *lines]
        close_widgets(old)
        self._reveal.description = "Reveal" if step.hidden else "Hide"
        self._answer.value = (
            "" if step.hidden else "".join(pages.render("answer", part) for part in step.drawn())
        )
        self._update_fallback()

    def _update_fallback(self) -> None:
        shown = [step for step in self._steps if not step.hidden]
        left = len(self._steps) - len(shown)
        notes = [f"A replay, with {wording.counted(left, 'result')} still hidden."] if left else []
        blocks: list[Rendered | str] = []
        for step in shown:
            blocks += [pages.render("verbatim", step.origin, "origin"), *step.drawn()]
        blocks += [pages.render("line", note, "quiet") for note in notes]
        texts = [f"{step.origin}\n{step.result}" for step in shown]
        self._fallback.update(blocks, "\n\n".join([*texts, *notes]), "Run the cell again.")


def _introduction(step: _Step) -> Any:
    result = step.result
    if isinstance(result, Comparison) and result.trials:
        name, own = wording.workload(result.snapshot), wording.written(result.baseline.effective)
        words = (f"{name} · {own}" if own else name) + ". How does each change compare?"
    else:
        words = (
            "Which gains hold on every machine?"
            if isinstance(result, SideBySide)
            else wording.examined(result)
        )
    return widgets.HTML(pages.render("verbatim", words, "sentence"))


def _quiz_row(step: _Step, index: int, item: QuizItem) -> Any:
    guess = step.guesses.get(index)
    prompt = widgets.HTML(
        pages.render("verbatim", item.prompt, "prompt"), layout={"width": "280px"}
    )
    if not step.hidden:
        return row(
            [
                prompt,
                widgets.HTML(
                    pages.render("verbatim", item.mark(guess), "mark"), layout={"flex": "1 1 260px"}
                ),
            ]
        )
    choices = widgets.ToggleButtons(
        options=list(dict.fromkeys(item.choices)),
        value=guess,
        style={"button_width": "auto"},
        layout={"flex": "1 1 260px"},
    )
    choices.observe(lambda change: step.guesses.update({index: change.new}), "value")
    return row([prompt, choices]).add_class("wb-quiz-item")
