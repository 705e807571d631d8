"""The panel's first tab, with the comparisons.

It only sets the values of widgets, which is safe from any thread.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import ipywidgets as widgets

from workbench.panel.controls import button, dropdown, error_html, row
from workbench.panel.run_actions import RunActions
from workbench.panel.tab import PanelHooks
from workbench.questions.compare.curves import curves_of
from workbench.questions.compare.record import Comparison
from workbench.questions.compare.sweep import SWEEPABLE, curve_task
from workbench.questions.compare.view import part, plot_of, rows, section, summary
from workbench.views import canvas, pages, wording
from workbench.views.report import Rendered
from workbench.views.rows import Row
from workbench.views.section import Section

_CHARTED = 10  # how many of the latest runs the bars show; the table has them all
_LEAST_ROWS = 4  # so that the first runs do not move what lies below the chart


class CompareTab:
    """The sentence and the chart are about the run in progress, or else the chosen one.

    A sweep's chart is curves.
    """

    def __init__(self, hooks: PanelHooks, on_choice: Callable[[], None]) -> None:
        self._hooks = hooks
        self.sentence = widgets.HTML(layout={"min_height": "52px"}).add_class("wb-says")
        self.chart, self.table = widgets.HTML().add_class("wb-chart"), widgets.HTML()
        self.rows: list[Row] = []
        self.blocks: list[Rendered] = []  # the finished runs, for the static copy
        self._curves: dict[int, Rendered] = {}  # by the id of a finished sweep
        self._subject: object = None  # the runs that were drawn last, and the chosen one
        self._shows_error = False
        self.actions = RunActions(hooks, on_choice)
        knobs = [
            (wording.knob(name), name)
            for name in SWEEPABLE
            if name not in hooks.session.unavailable
        ]
        self.knob = dropdown("over", options=knobs, layout={"width": "190px"})
        self.sweep = button(
            "Sweep",
            self._sweep,
            "Run through this knob's values, with the other knobs as they are set",
        )
        self.sweep.disabled = not knobs
        self.box = widgets.VBox(
            [self.sentence, self.chart, row([self.sweep, self.knob]), self.table, self.actions.box]
        )

    def say(self, words: str) -> None:
        self._shows_error = False
        self.sentence.value = pages.render("line", words, "sentence")

    def show_error(self, error: Exception) -> None:
        """It stays until there is something new to say."""
        self._shows_error = True
        self.sentence.value = error_html(error, "sentence")

    def _sweep(self) -> None:
        try:
            self._hooks.start(
                curve_task(self._hooks.session.workload, self.knob.value, self._hooks.config()),
                "Sweep",
            )
        except Exception as error:  # noqa: BLE001 - a widget's callback would hide it
            self.show_error(error)

    def draw(
        self, finished: list[Comparison], running: Comparison | None, said: Sequence[str]
    ) -> None:
        """`said` are the warnings that the panel shows elsewhere."""
        mismatch = self._hooks.session.mismatch
        self.rows = every = rows(finished, running, mismatch)
        sweeps = {id(each): each for each in finished if curves_of(each)}
        barred = [run for run in every if run.is_baseline or id(run.result) not in sweeps]
        if running:
            self._show_table([*finished, running], summary([running]), said)
            self._show_chart(*self._plot([running], barred))
            return

        self.actions.offer(every[1:])
        chosen = self.actions.chosen
        about = [each for each in finished if chosen and each is chosen.result] or finished[-1:]
        if finished and not finished[-1].trials and finished[-1].baseline.status != "ok":
            about = finished[-1:]  # a failure of the code as written is no run to choose
        earlier = [wording.measured_on(how) for how in map(mismatch, about) if how]
        words = " ".join([*earlier, summary(about)]) if about else "Change a knob, or press Run."
        subject = list(map(id, finished)), self.actions.picker.index
        if subject != self._subject or not self._shows_error:
            self.say(words)
        self._subject = subject
        self._show_table(finished, words, said)
        bars, description = self._plot([], barred)
        self._curves = {
            key: self._curves.get(key) or part([each], rows([each])) for key, each in sweeps.items()
        }
        curves = self._curves.get(id(about[0])) if about else None
        self._show_chart(
            *((curves.image, curves.section.picture) if curves else (bars, description))
        )
        self.blocks = list(self._curves.values())
        if plain := [each for each in finished if id(each) not in sweeps]:
            self.blocks.insert(0, part(plain, barred, drawn=(bars, description)))

    def _plot(self, group: list[Comparison], barred: list[Row]) -> tuple[bytes, str]:
        figure, description = plot_of(group, [*barred[:1], *barred[1:][-_CHARTED:]], _LEAST_ROWS)
        return canvas.png(figure), description

    def _show_chart(self, image: bytes, description: str) -> None:
        self.chart.value = pages.render("plot", image, description)

    def _show_table(self, group: list[Comparison], sentence: str, said: Sequence[str]) -> None:
        shown = section(group, self.rows, sentence=sentence) if group else Section("", "")
        if len(self.rows) > _CHARTED + 1:
            shown = replace(shown, notes=[*shown.notes, f"The bars show {_CHARTED} runs at most."])
        warnings = [
            warning for latest in group[-1:] for warning in latest.warnings if warning not in said
        ]
        self.table.value = pages.render(
            "below_plot", Rendered(shown, "", warnings=warnings), "panel"
        )
