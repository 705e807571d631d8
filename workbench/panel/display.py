"""The part of the panel that shows results. It only sets the values of widgets, which is safe from any thread."""

import ipywidgets as widgets

from workbench.results.trial import Comparison
from workbench.views import canvas, pages, plots, sentence
from workbench.views.rows import SCALED, Row, rows

_CHARTED = 10  # the latest runs; the table has them all
_LEAST_ROWS = 4  # so that the first runs do not move what lies below the chart


class ResultsView:
    def __init__(self) -> None:
        self.sentence = widgets.HTML(layout={"min_height": "52px"}).add_class("wb-says")
        self.chart = widgets.Image(format="png").add_class("wb-chart")
        self.table = widgets.HTML()
        self.rows: list[Row] = []
        self.html = ""  # the finished runs, for the still form
        self.chart.value = canvas.png(plots.figure([], _LEAST_ROWS))

    def say(self, words: str) -> None:
        self.sentence.value = pages.render("line", words, "sentence")

    def draw(self, finished: list[Comparison], running: Comparison | None = None) -> None:
        self.rows = every = rows(finished, running)
        charted = [*every[:1], *every[1:][-_CHARTED:]]
        self.chart.value = canvas.png(plots.figure(charted, _LEAST_ROWS))
        caption = [SCALED] * (len(finished) > 1) + [f"The chart shows the last {_CHARTED} runs."] * (every != charted)
        self.table.value = pages.render("table", every, " ".join(caption), finished[-1].warnings if finished else [])
        if running:
            return
        self.say(sentence.summary(finished[-1:]) if finished else "Change a knob, or press Run.")
        self.html = pages.render("result", pages.section(every, finished, self.chart.value)) if finished else ""
