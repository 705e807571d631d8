"""The panel's first tab, with the comparisons. It only sets the values of widgets, which is safe from any thread."""

from collections.abc import Callable

import ipywidgets as widgets

from workbench.panel.controls import error_html
from workbench.questions.compare.record import Comparison
from workbench.questions.compare.view import SCALED, group_html, rows, summary
from workbench.views import canvas, pages, plots, wording
from workbench.views.rows import Row

_CHARTED = 10  # how many of the latest runs the chart shows; the table has them all
_LEAST_ROWS = 4  # so that the first runs do not move what lies below the chart


class CompareTab:
    def __init__(self, mismatch: Callable[[Comparison], str]) -> None:
        self._mismatch = mismatch
        self.sentence = widgets.HTML(layout={"min_height": "52px"}).add_class("wb-says")
        self.chart = widgets.Image(format="png").add_class("wb-chart")
        self.table = widgets.HTML()
        self.rows: list[Row] = []
        self.html = ""  # the finished runs, for the static fallback
        self.chart.value = canvas.png(plots.figure([], _LEAST_ROWS))

    def say(self, words: str) -> None:
        self.sentence.value = pages.render("line", words, "sentence")

    def show_error(self, error: Exception) -> None:
        self.sentence.value = error_html(error, "sentence")

    def draw(self, finished: list[Comparison], running: Comparison | None, said: list[str]) -> None:
        """`said` are the warnings that the panel shows elsewhere."""
        self.rows = every = rows(finished, running, self._mismatch)
        charted = [*every[:1], *every[1:][-_CHARTED:]]
        self.chart.value = canvas.png(plots.figure(charted, _LEAST_ROWS))
        caption = [SCALED] if len(finished) > 1 else []
        if every != charted:
            caption.append(f"The chart shows the last {_CHARTED} runs.")
        warnings = [warning for latest in finished[-1:] for warning in latest.warnings if warning not in said]
        self.table.value = pages.render("table", every, " ".join(caption), warnings)
        if running:
            return
        earlier = [wording.measured_on(how) for how in map(self._mismatch, finished[-1:]) if how]
        self.say(" ".join([*earlier, summary(finished[-1:])]) if finished else "Change a knob, or press Run.")
        self.html = group_html(every, finished, self.chart.value) if finished else ""
