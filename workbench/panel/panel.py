"""`Panel`: controls, buttons and results, wired to a Session."""

import threading
import time
import weakref
from typing import Any

import ipywidgets as widgets
from IPython.core.getipython import get_ipython
from IPython.display import display

from workbench.compat.notebook import variable_holding
from workbench.config import Config
from workbench.measure.options import Progress, Task
from workbench.panel.compare_tab import CompareTab
from workbench.panel.controls import Controls
from workbench.panel.elements import (
    button,
    checkbox,
    close_widgets,
    error_html,
    html,
    note,
    row,
    set_visible,
    warning,
)
from workbench.panel.header import Header
from workbench.panel.places import Places
from workbench.panel.runs import Runs, awaited
from workbench.panel.static_fallback import StaticFallback
from workbench.panel.tab import PanelHooks
from workbench.panel.tabs import ReviewArea, make_tabs
from workbench.panel.train_tab import TrainTab
from workbench.panel.training import KernelTraining, start_following, stop_following
from workbench.questions.compare.record import Comparison
from workbench.questions.compare.run import compare_task
from workbench.questions.compare.view import comparisons_of, summary
from workbench.results.base import weights_of
from workbench.results.results_file import Results
from workbench.runner import quiet
from workbench.session import Session
from workbench.views import wording
from workbench.views.pages import render
from workbench.views.progress import Previews
from workbench.views.report import Rendered

_REDRAW_SECONDS = 1.5  # a drawing holds up the turns, so the first four go without one
_PLOTS = 16  # in the static copy: one for each question, and two sweeps
_NOTHING = "The panel has measured nothing yet. It needs JupyterLab; elsewhere, use compare."
_places = Places["Panel"]()


class Panel:
    """Mirrors the results of its Workbench, and measures the Config that its controls show."""

    def __init__(self, session: Session, bench: object = None) -> None:
        """Make the panel. `bench` is the object that the user has a name for."""
        self._session = session
        self._bench = weakref.ref(bench or self)
        self._runs = Runs(session, self._on_progress, self._on_idle)
        self._drawing = threading.RLock()
        self._is_open = False
        self._open()

    def _open(self) -> None:
        """Make the widgets, unless they exist. A panel that was replaced has given them up."""
        if self._is_open:
            return
        session = self._session
        hooks = PanelHooks(
            session,
            lambda: self._controls.config,
            self._start,
            self._show_config,
            self._apply,
            self._select,
        )
        self._review = ReviewArea(hooks)
        self._header = Header(session, self._review.starter)
        self._controls = Controls(session, self._on_change)
        self._refusal = html("wb-refusal")
        self._view = CompareTab(hooks, self._redraw)
        self._train = TrainTab(hooks, self._on_training)
        self._tabs = {tab.title: tab for tab in make_tabs(hooks, self._train)}
        self._titles = ["Compare", *self._tabs]
        self._pages = widgets.Tab([self._view.box, *(tab.box for tab in self._tabs.values())])
        for index, title in enumerate(self._titles):
            self._pages.set_title(index, title)
        self._fallback = StaticFallback(_PLOTS)
        self._widget = self._fallback.live(
            *self._header.parts,
            self._review.box,
            self._controls.first_row,
            self._controls.more,
            self._make_toolbar(),
            self._refusal,
            self._pages,
        )

        self._gpu_notices: list[str] = []
        self._previews = Previews()
        self._drawn_at = 0.0
        self._drawn_stage = -1  # how far the run had come when it was last drawn
        self._drawn_weights = ""  # empty while no answer depends on them
        self._shows_a_run = False
        self._is_run_due = False  # the controls are to be measured when a long run has ended
        self._is_open = True
        session.listeners.append(self._redraw)
        if shell := get_ipython():
            shell.events.register("post_run_cell", self._after_cell)
        self._redraw()
        start_following(self._train)

    def _make_toolbar(self) -> Any:
        self._run = button(
            "Run", self.run, "Measure these settings against the code as written", "primary"
        )
        self._stop = button("Stop", self.stop, "End the run and its workers")
        self._stop.disabled = True
        self._automatic = checkbox("Run on change", True)
        self._bar = widgets.FloatProgress(max=1, layout={"width": "130px", "visibility": "hidden"})
        self._status = html("wb-status")
        self._stop_other = button(
            "End that run", _stop_awaited, "Stop the run that this one waits for"
        )
        set_visible(self._stop_other, False)
        return row(
            self._run,
            self._stop,
            self._controls.toggle,
            self._automatic,
            self._bar,
            self._status,
            self._stop_other,
        )

    def _close(self) -> None:
        """Give up the widgets of a panel that is off the page.

        Its bursts end, but a training goes on.
        """
        if self._runs.answering != "Train":
            self._runs.stop()
        stop_following(self._train)
        self._session.listeners.remove(self._redraw)
        if shell := get_ipython():
            shell.events.unregister("post_run_cell", self._after_cell)
        with self._drawing:
            self._is_open = self._is_run_due = False
            close_widgets(self._widget)

    def show(self) -> None:
        """Display the panel, and start to measure the code as written if nothing is measured yet.

        Returns:
            None.

        Example:
            ```python
            bench.panel().show()
            ```
        """
        self._open()
        for replaced in _places.show(self):
            replaced._close()  # noqa: SLF001
            self._train.inherit(replaced._train)  # noqa: SLF001
            self._redraw()
        display(self._widget)
        self._fallback.show()
        if self._session.closed:
            return
        if not self._session.workload.capabilities.has_step:
            self._compare()  # which only says why it cannot
            self._select("Diagnose")
            return
        is_measured = not all(map(self._session.mismatch, self._session.results.results))
        with self._drawing:
            if self._train.underway:
                self._select("Train")
                self._is_run_due |= not is_measured
            elif is_measured:
                self._runs.prepare()
            elif self._runs.wait(0):
                self.run()

    def run(self) -> None:
        """Start to measure the setting that the controls show, as the Run button does.

        Returns:
            None, at once. The result is added to `Workbench.results` when the run ends.

        Example:
            ```python
            panel = bench.panel()
            panel.run()
            panel.wait()
            print(bench.results[-1])
            ```
        """
        self._open()
        self._select("Compare")
        self._compare()

    def stop(self) -> None:
        """End the current run and its workers, as the Stop button does.

        A training keeps what it has learnt.

        Returns:
            None, at once. Use `wait` to know when the run has ended.

        Example:
            ```python
            panel = bench.panel()
            panel.run()
            panel.stop()
            panel.wait()
            ```
        """
        self._is_run_due = False
        if not self._runs.busy and (training := self._train.underway):
            training.stop()
        self._runs.stop()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until the panel has no run left, and shows no training.

        Args:
            timeout: The longest wait, in seconds. Defaults to None, no limit.

        Returns:
            True if the runs have ended, and False if `timeout` passed first.

        Example:
            ```python
            panel = bench.panel()
            panel.run()
            print(panel.wait(timeout=60))
            ```
        """
        began = time.monotonic()
        training = self._train.underway
        if self._is_open and training and not training.ended.wait(timeout):
            return False
        if timeout is not None:
            timeout = max(0, began + timeout - time.monotonic())
        return self._runs.wait(timeout)

    def _ipython_display_(self) -> None:
        self.show()

    def _after_cell(self, *_: object) -> None:
        """Redraw if the cell has trained the model, or loaded other weights."""
        if self._drawn_weights and self._drawn_weights != self._session.weights.now():
            self._redraw()

    def _select(self, title: str) -> None:
        self._pages.selected_index = self._titles.index(title)

    def _on_change(self) -> None:
        if not self._automatic.value:
            return
        with self._drawing:
            running = "Train" if self._train.underway else self._runs.answering
            if running:  # a long run must not end because a knob was touched
                self._is_run_due = True
                self._refusal.value = note(
                    f"{running} is still running. This setting is measured when it has finished."
                )
                return
            self._compare(debounced=True)
            if self._pages.selected_index and self._runs.busy:
                self._refusal.value = note("This setting is being measured, on the Compare tab.")

    def _compare(self, debounced: bool = False) -> None:
        config = self._controls.config
        try:
            task = compare_task(self._session.workload, [config] if config != Config() else [])
            self._start(task, "Run", debounced)
        except Exception as error:  # noqa: BLE001 - most often, knobs that do not go together
            self._view.show_error(error)
            if self._pages.selected_index:
                self._refusal.value = error_html(error)

    def _start(self, task: Task[Any], name: str, debounced: bool = False) -> None:
        with self._drawing:
            running = self._runs.answering
            if name == "Train" and self._train.underway and not self._runs.busy:
                running = "A training"  # of another panel
            if running == name:
                return
            if running:
                self._refusal.value = warning(
                    f"{running} is still running, so {name} did not start. Wait, or press Stop."
                )
                return
            self._refusal.value = ""
            self._drawn_stage = -1
            self._show_busy(Progress("starting", 0))
            self._runs.request(task, name, debounced)

    def _show_busy(self, progress: Progress) -> None:
        self._stop.disabled = False
        self._bar.layout.visibility = "visible"
        self._bar.value = progress.done
        self._set_status(progress.activity)

    def _show_idle(self) -> None:
        if training := self._train.underway:
            self._show_busy(training.progress)
            return
        self._stop.disabled = True
        self._bar.layout.visibility = "hidden"
        self._refusal.value = ""
        self._set_status("")
        if self._is_run_due and not self._session.closed:
            self._is_run_due = False
            self._compare()

    def _set_status(self, words: str, is_waiting: bool = False) -> None:
        self._status.value = note(words)
        set_visible(self._stop_other, is_waiting)

    def _on_training(self, training: KernelTraining) -> None:
        """Show any panel's training as this one's own, unless a run of this one waits for it."""
        with self._drawing:
            self._train.show(training)
            if not training.is_underway:
                self._redraw()
                if not self._runs.busy:
                    self._show_idle()
            elif training.session is self._session or not self._runs.busy:
                self._show_busy(training.progress)

    def _show_config(self, config: Config) -> None:
        automatic = self._automatic.value
        self._automatic.value = False
        self._controls.show(config)
        self._automatic.value = automatic

    def _apply(self, config: Config) -> None:
        self._show_config(config)
        self.run()

    def _on_progress(self, progress: Progress) -> None:
        self._bar.value = progress.done
        if progress.printed:
            self._refusal.value = note(progress.printed)
        if progress.preview and (image := self._previews.image(progress.preview)):
            self._tabs["Tune"].live.value = render("plot", image, "The curves so far.")
        if progress.activity == quiet.WAITING:
            self._set_status(f"waiting for {awaited()}", is_waiting=True)
        elif progress.so_far is None:
            self._set_status(progress.activity)
        else:
            so_far = progress.so_far()
            assert isinstance(so_far, Comparison)
            self._set_status(f"{progress.activity}, {so_far.seconds:.0f} s")
            self._show_run(so_far)

    def _show_run(self, so_far: Comparison) -> None:
        """Draw a new bar and the verdict at once, and other changes now and then."""
        trials = [so_far.baseline, *so_far.trials]
        bars = sum(trial.throughput is not None for trial in trials)
        has_verdict = all(trial.status != "cancelled" for trial in trials)
        stage = bars + has_verdict
        if stage == self._drawn_stage and time.monotonic() - self._drawn_at <= _REDRAW_SECONDS:
            return
        if has_verdict and not so_far.swept:  # a sweep may go on
            self._view.say(summary([so_far]))
        else:
            settings = ", ".join(
                wording.label(trial.config, self._session.written)
                for trial in so_far.trials
                if trial.status == "cancelled"
            )
            rest = "the whole training" if so_far.swept else "the code as written"
            self._view.say(f"Measuring {settings or rest}…")
        self._redraw(so_far)
        self._drawn_at = time.monotonic()
        self._drawn_stage = stage

    def _on_idle(self, problem: Exception | None) -> None:
        with self._drawing:
            if self._runs.busy:  # a newer request came meanwhile
                return
            self._tabs["Tune"].live.value = ""
            try:
                if problem or self._shows_a_run:
                    self._redraw()
            except Exception as error:  # noqa: BLE001 - it is shown below
                problem = problem or error
            if problem:
                self._view.show_error(problem)
                self._select("Compare")
            self._show_idle()

    def _redraw(self, running: Comparison | None = None) -> None:
        with self._drawing, self._session.weights.digested_once():
            if not self._is_open:
                return
            session = self._session
            own = [each for each in comparisons_of(session.results) if not each.is_of_versions]
            self._shows_a_run = running is not None
            if not running:
                self._gpu_notices = session.gpu_notices()
            self._view.draw(own, running, self._gpu_notices)
            if running:
                return
            self._header.draw(self._view.rows, self._gpu_notices)
            under_table = own[-1].warnings if own else []
            self._view.actions.redraw(self._gpu_notices + under_table)
            answers = list(self._view.actions.shown)
            for tab in (self._review, *self._tabs.values()):
                tab.redraw(self._gpu_notices)
                answers += tab.shown
            self._drawn_weights = session.weights.now() if any(map(weights_of, answers)) else ""
            self._update_static_copy(Results([*own, *answers]))
            self._run.disabled = session.closed

    def _update_static_copy(self, shown: Results) -> None:
        """Copy what each tab shows, under the tab's name."""
        by_tab = {"Review": self._review.blocks}
        by_tab["Compare"] = self._view.blocks + self._view.actions.blocks
        by_tab |= {title: tab.blocks for title, tab in self._tabs.items()}
        blocks: list[Rendered | str] = []
        for title, parts in by_tab.items():
            if parts:
                blocks += [render("tab_heading", title), *parts]
        header = self._header
        header.export.disabled = not blocks
        notices = header.notices.value + header.fault.value if blocks else note(_NOTHING)
        if name := variable_holding(self._bench() or self):
            remedy = f"To keep it, run `{name}` in a new cell, or press Export report."
        else:
            remedy = "Press Export report."
        self._fallback.update([notices, *blocks], str(shown) or _NOTHING, remedy)


def _stop_awaited() -> None:
    if cancel := quiet.current():
        cancel.set()
