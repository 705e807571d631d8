"""The panel's first tab, with the comparisons.

It only sets the values of widgets, which is safe from any thread.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import ipywidgets as widgets

from workbench.config.knobs import knobs_with
from workbench.config.traits import Trait
from workbench.panel.elements import button, dropdown, error_html, html, row
from workbench.panel.run_actions import RunActions
from workbench.panel.tab import PanelHooks
from workbench.questions.compare.curves import curves_of
from workbench.questions.compare.record import Comparison
from workbench.questions.compare.sweep import curve_task
from workbench.questions.compare.view import part, plot_of, rows, section, summary
from workbench.views import canvas, wording
from workbench.views.pages import render
from workbench.views.report import Rendered
from workbench.views.rows import Row
from workbench.views.section import Section

_CHARTED = 10  # how many of the latest runs the bars show; the table has them all
_LEAST_ROWS = 4  # so that the first runs do not move what lies below the chart


class CompareTab:
    """The sentence and the chart are about the run in progress, or else the chosen one.

    A sweep's chart is curves, and any other run's is bars.
    """

    def __init__(self, hooks: PanelHooks, on_choice: Callable[[], None]) -> None:
        self._hooks = hooks
        self.sentence = html("wb-says", min_height="52px")
        self.chart = html("wb-chart")
        self.table = widgets.HTML()
        self.rows: list[Row] = []
        self.blocks: list[Rendered] = []  # the finished runs, for the static copy
        self._curves: dict[int, Rendered] = {}  # by the id of a finished sweep
        self._barred: list[Row] | None = None  # the rows that `_bars` shows
        self._subject: object = None  # the runs that were drawn last, and the chosen one
        self._shows_error = False
        self.actions = RunActions(hooks, on_choice)
        knobs = [
            (wording.knob(name), name)
            for name in knobs_with(Trait.SWEEPABLE)
            if name not in hooks.session.unavailable
        ]
        self._knob = dropdown("over", options=knobs, layout={"width": "190px"})
        sweep = button(
            "Sweep",
            self._sweep,
            "Run through this knob's values, with the other knobs as they are set",
        )
        sweep.disabled = not knobs
        self.box = widgets.VBox(
            [self.sentence, self.chart, row(sweep, self._knob), self.table, self.actions.box]
        )

    def say(self, words: str) -> None:
        self._shows_error = False
        self.sentence.value = render("line", words, "sentence")

    def show_error(self, error: Exception) -> None:
        """Show the error until there is something new to say."""
        self._shows_error = True
        self.sentence.value = error_html(error, "sentence")

    def _sweep(self) -> None:
        hooks = self._hooks
        try:
            task = curve_task(hooks.session.workload, self._knob.value, hooks.config())
            hooks.start(task, "Sweep")
        except Exception as error:  # noqa: BLE001 - a widget's callback would hide it
            self.show_error(error)

    def draw(
        self, finished: list[Comparison], running: Comparison | None, said: Sequence[str]
    ) -> None:
        """Draw the runs, less the warnings in `said`, which the panel shows elsewhere."""
        self.rows = rows(finished, running, self._hooks.session.mismatch)
        sweeps = {id(each): each for each in finished if curves_of(each)}
        barred = [run for run in self.rows if run.is_baseline or id(run.result) not in sweeps]
        if running:
            self._show_table([*finished, running], summary([running]), said)
            self.chart.value = render("plot", *_plot([running], barred))
            return

        self.actions.offer(self.rows[1:])
        featured = self._featured(finished)
        words = self._sentence_about(featured)
        subject = list(map(id, finished)), self.actions.picker.index
        if subject != self._subject or not self._shows_error:
            self.say(words)
        self._subject = subject
        self._show_table(finished, words, said)

        self._curves = {
            key: self._curves.get(key) or part([each], rows([each])) for key, each in sweeps.items()
        }
        curves = self._curves.get(id(featured))
        if curves:
            self.chart.value = render("plot", curves.image, curves.section.picture)
        else:
            self.chart.value = render("plot", *self._bars_of(barred))
        self.blocks = list(self._curves.values())
        if plain := [each for each in finished if id(each) not in sweeps]:
            self.blocks.insert(0, part(plain, barred, drawn=self._bars_of(barred)))

    def _featured(self, finished: list[Comparison]) -> Comparison | None:
        """Return the comparison that holds the chosen run, or else the latest."""
        if not finished:
            return None
        latest = finished[-1]
        chosen = self.actions.chosen
        # A failure of the code as written is no run that could be chosen.
        has_failed = not latest.trials and latest.baseline.status != "ok"
        if has_failed or not chosen:
            return latest
        return next(each for each in finished if each is chosen.result)

    def _sentence_about(self, comparison: Comparison | None) -> str:
        if not comparison:
            return "Change a knob, or press Run."
        caveat = wording.caveat(comparison, self._hooks.session.mismatch(comparison))
        return f"{caveat} {summary([comparison])}".lstrip()

    def _bars_of(self, barred: list[Row]) -> tuple[bytes, str]:
        if barred != self._barred:
            self._bars = _plot([], barred)
            self._barred = barred
        return self._bars

    def _show_table(self, group: list[Comparison], sentence: str, said: Sequence[str]) -> None:
        shown = section(group, self.rows, sentence=sentence) if group else Section("", "")
        if len(self.rows) > _CHARTED + 1:
            shown = replace(shown, notes=[*shown.notes, f"The bars show {_CHARTED} runs at most."])
        table = Rendered(shown, "", warnings=group[-1].warnings if group else ())
        self.table.value = render("below_plot", table.without(said), "panel")


def _plot(group: list[Comparison], barred: list[Row]) -> tuple[bytes, str]:
    """Return the picture and its description. The first row, the baseline, always has a bar."""
    figure, description = plot_of(group, barred[:1] + barred[1:][-_CHARTED:], _LEAST_ROWS)
    return canvas.png(figure), description
