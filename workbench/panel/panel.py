"""`Panel`: controls, buttons and results, wired to a Session."""

import dataclasses
import itertools
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from workbench.analysis.compare import Progress
from workbench.analysis.session import Session
from workbench.config import Config
from workbench.panel.controls import Controls
from workbench.panel.display import ResultsView
from workbench.panel.runs import Runs
from workbench.records.comparison import Comparison
from workbench.views import wording
from workbench.views.pages import render
from workbench.views.rows import Row

_REDRAW_SECONDS = 0.8


class Panel:
    """Mirrors the results of its Workbench, and measures the Config that its controls show."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._view = ResultsView()
        self._runs = Runs(session, self._on_progress, self._on_idle)
        self._controls = Controls(session, self._on_change)
        self._drawing = threading.RLock()
        self._drawn_at, self._bars_drawn = 0.0, -1

        self._run = _button("Run", self.run, "Measure these settings against the code as written", "primary")
        self._stop = _button("Stop", self.stop, "End the run and its workers")
        self._stop.disabled = True
        self._automatic = widgets.Checkbox(True, description="Run on change", indent=False, layout={"width": "auto"})
        self._bar = widgets.FloatProgress(max=1, layout={"width": "130px", "visibility": "hidden"})
        self._status = widgets.HTML().add_class("wb-status")
        self._picker = widgets.Dropdown(description="Earlier run", style={"description_width": "auto"})
        self._restore = _button("Restore", self._restore_run, "Set the controls to this run's settings")
        self._remove = _button("Remove", self._remove_run, "Remove this run from the results")
        self._export = _button("Export report", self._export_report, "Write one HTML file beside the notebook")
        self._exported = widgets.HTML()
        self._widget = self._laid_out()

        session.listeners.append(self._redraw)
        self._redraw()

    def show(self) -> None:
        """Display the panel, and measure the code as written unless something is measured already."""
        display(self._widget)
        self._view.show_still()
        if not self._session.results.results and not self._session.closed and self._runs.wait(0):
            self.run()

    def run(self) -> None:
        """Measure the settings that the controls show. Returns at once."""
        self._request(debounced=False)

    def stop(self) -> None:
        """End the run and its workers."""
        self._runs.stop()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until no run is left. False if `timeout` seconds passed first."""
        return self._runs.wait(timeout)

    def _ipython_display_(self) -> None:
        self.show()

    def _laid_out(self) -> Any:
        more = widgets.ToggleButton(description="More knobs", icon="caret-down", layout={"width": "auto"})
        self._controls.more.layout.display = "none"
        widgets.dlink((more, "value"), (self._controls.more.layout, "display"), lambda on: None if on else "none")
        heading = wording.subject(self._session.snapshot, self._session.machine)
        wrapping = {"flex_flow": "row wrap", "align_items": "center"}
        parts = [
            widgets.HTML(render("style") + render("panel_style") + render("line", heading, "quiet")),
            self._controls.first_row,
            self._controls.more,
            widgets.HBox([self._run, self._stop, more, self._automatic, self._bar, self._status], layout=wrapping),
            self._view.sentence,
            self._view.chart,
            self._view.table,
            widgets.HBox([self._picker, self._restore, self._remove, self._export, self._exported], layout=wrapping),
        ]
        return _Box(parts).add_class("wb-panel").add_class(f"wb-live-{self._view.key}")

    def _on_change(self) -> None:
        if self._automatic.value:
            self._request(debounced=True)

    def _request(self, debounced: bool) -> None:
        with self._drawing:
            self._stop.disabled = False
            self._bar.value, self._bar.layout.visibility = 0, "visible"
            self._bars_drawn = -1
            self._set_status("starting")
            self._runs.request(self._controls.config, debounced)

    def _on_progress(self, progress: Progress) -> None:
        self._bar.value = progress.done
        so_far = progress.so_far()
        self._set_status(f"{progress.activity}, {so_far.seconds:.0f} s")
        bars = sum(trial.throughput is not None for trial in (so_far.baseline, *so_far.trials))
        if bars != self._bars_drawn or time.monotonic() - self._drawn_at > _REDRAW_SECONDS:
            config = so_far.trials[0].config if so_far.trials else Config()
            name = wording.label(config, self._session.written) if so_far.trials else "the code as written"
            self._view.say(f"Measuring {name}…")
            self._redraw(so_far)
            self._drawn_at, self._bars_drawn = time.monotonic(), bars

    def _on_idle(self, problem: str) -> None:
        with self._drawing:
            if self._runs.busy:  # a newer request came meanwhile
                return
            if problem or any(row.running for row in self._view.rows):
                self._redraw()
            if problem:
                self._view.say(problem)
            self._stop.disabled, self._bar.layout.visibility = True, "hidden"
            self._set_status("")

    def _set_status(self, words: str) -> None:
        self._status.value = render("line", words, "quiet")

    def _redraw(self, running: Comparison | None = None) -> None:
        with self._drawing:
            self._view.draw(self._session.results.results, running)
            if running:
                return
            runs = self._finished_runs()
            self._picker.options = [(f"{index + 1}. {row.label}", index) for index, row in enumerate(runs)]
            self._picker.index = len(runs) - 1 if runs else None
            self._picker.disabled = self._restore.disabled = self._remove.disabled = not runs
            self._export.disabled = not self._view.rows
            self._run.disabled = self._session.closed

    def _finished_runs(self) -> list[Row]:
        measuring = {id(row.comparison) for row in self._view.rows if row.running}
        return [row for row in self._view.rows[1:] if id(row.comparison) not in measuring]

    def _restore_run(self) -> None:
        automatic, self._automatic.value = self._automatic.value, False  # it is measured already
        self._controls.show(self._finished_runs()[self._picker.value].trial.config)
        self._automatic.value = automatic

    def _remove_run(self) -> None:
        row = self._finished_runs()[self._picker.value]
        assert row.comparison
        others = [trial for trial in row.comparison.trials if trial is not row.trial]
        self._session.replace(row.comparison, dataclasses.replace(row.comparison, trials=others))

    def _export_report(self) -> None:
        names = (f"workbench-report{f'-{number}' * (number > 1)}.html" for number in itertools.count(1))
        try:
            path = self._session.results.report(next(name for name in names if not Path(name).exists()))
            self._exported.value = render("line", f"Wrote {path}", "quiet")
        except (OSError, ValueError) as error:
            self._exported.value = render("line", f"No report was written. {error}", "warning")


class _Box(widgets.VBox):  # type: ignore[misc]
    def __repr__(self) -> str:
        return ""  # what a saved notebook shows in the widget's place; the still form follows it


def _button(label: str, action: Callable[[], None], tooltip: str, style: str = "") -> Any:
    button = widgets.Button(description=label, tooltip=tooltip, button_style=style, layout={"width": "auto"})
    button.on_click(lambda _: action())
    return button
