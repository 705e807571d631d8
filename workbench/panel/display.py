"""The part of the panel that shows results. It only sets the values of widgets, which is safe from any thread."""

import uuid
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from workbench.records.comparison import Comparison
from workbench.views import canvas, pages, plots, sentence
from workbench.views.rows import SCALED, Row, rows

_CHARTED = 10  # the latest runs; the table has them all
_LEAST_ROWS = 4  # so that the first runs do not move what lies below the chart


class ResultsView:
    def __init__(self) -> None:
        self.key = uuid.uuid4().hex[:8]
        self.sentence = widgets.HTML(layout={"min_height": "52px"}).add_class("wb-says")
        self.chart = widgets.Image(format="png").add_class("wb-chart")
        self.table = widgets.HTML()
        self.rows: list[Row] = []
        self._stills: list[Any] = []
        self._section: dict[str, Any] | None = None
        self._answers = ""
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
        self._section = pages.section(every, finished, self.chart.value) if finished else None

    def update_stills(self, answers: str) -> None:
        """`answers` is the HTML of the other tabs."""
        self._answers = answers
        for handle in self._stills:
            handle.update(self._bundle(), raw=True)

    def show_still(self) -> None:
        """Add the form that outlives the kernel: widgets are empty in a saved or exported notebook."""
        if handle := display(self._bundle(), raw=True, display_id=True):
            self._stills = [*self._stills[-4:], handle]

    def _bundle(self) -> dict[str, str]:
        still = pages.render("still", self.key, self._section, self._answers)
        return {"text/html": still, "text/plain": "The panel needs JupyterLab. Elsewhere, use compare."}
