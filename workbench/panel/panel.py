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
from workbench.panel.controls import Controls, button, close_widgets, error_html, row
from workbench.panel.places import Places
from workbench.panel.runs import Runs, awaited
from workbench.panel.static_fallback import StaticFallback
from workbench.panel.tab import PanelHooks
from workbench.panel.tabs import make_tabs
from workbench.panel.train_tab import TrainTab
from workbench.panel.training import KernelTraining, start_following, stop_following
from workbench.questions.compare.record import Comparison
from workbench.questions.compare.run import compare_task
from workbench.questions.compare.view import comparisons_of, summary
from workbench.results.base import weights_of
from workbench.results.files import unused_name
from workbench.results.results_file import Results
from workbench.runner import quiet
from workbench.session import Session
from workbench.views import first_look, wording
from workbench.views.pages import render
from workbench.views.report import Rendered

_REDRAW_SECONDS = 1.2
_PLOTS = 13  # in the static copy: one for each question, and two sweeps
_NOTHING = "The panel has measured nothing yet. It needs JupyterLab; elsewhere, use compare."
_places: "Places[Panel]" = Places()


def _what_is_left(so_far: Comparison) -> str:
    return "the whole job" if so_far.swept else "the code as written"


class Panel:
    """Mirrors the results of its Workbench, and measures the Config that its controls show."""

    def __init__(self, session: Session, bench: object = None) -> None:
        """`bench` is what the user has a name for."""
        self._session, self._bench = session, weakref.ref(bench or self)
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
            session, lambda: self._controls.config, self._start, self._show_config, self._apply
        )
        self._view, self._fallback = CompareTab(hooks, self._redraw), StaticFallback(_PLOTS)
        self._train = TrainTab(hooks, self._on_training)
        self._controls = Controls(session, self._on_change)
        self._drawn_at, self._bars_drawn, self._shows_a_run = 0.0, -1, False
        self._drawn_weights = ""  # empty while no answer depends on them
        self._is_run_due = False  # the controls are to be measured when a long run has ended

        self._run = button(
            "Run", self.run, "Measure these settings against the code as written", "primary"
        )
        self._stop = button("Stop", self.stop, "End the run and its workers")
        self._stop.disabled = True
        self._stop_other = button(
            "End that run", self._stop_awaited, "Stop the run that this one waits for"
        )
        self._stop_other.layout.display = "none"
        self._refusal = widgets.HTML().add_class("wb-refusal")
        self._automatic = widgets.Checkbox(
            True, description="Run on change", indent=False, layout={"width": "auto"}
        )
        self._bar = widgets.FloatProgress(max=1, layout={"width": "130px", "visibility": "hidden"})
        self._status = widgets.HTML().add_class("wb-status")
        self._export = button(
            "Export report", self._export_report, "Write one HTML file beside the notebook"
        )
        self._heading = widgets.HTML(layout={"flex": "1 1 280px"}).add_class("wb-heading")
        self._exported = widgets.HTML()
        self._gpu_notices: list[str] = []
        self._gpu = widgets.HTML().add_class("wb-gpu")
        self._fault = widgets.HTML(layout={"display": "none"}).add_class("wb-fault")
        self._tabs = {tab.title: tab for tab in make_tabs(hooks, self._train)}
        self._pages = widgets.Tab()
        self._widget = self._build_layout()

        self._is_open = True
        session.listeners.append(self._redraw)
        if shell := get_ipython():
            shell.events.register("post_run_cell", self._after_cell)
        self._redraw()
        start_following(self._train)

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
            close_widgets([self._widget])

    def show(self) -> None:
        """Display the panel, and start to measure the code as written unless something is measured already.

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
        self._compare(debounced=False)

    def stop(self) -> None:
        """End the current run and its workers, as the Stop button does. A training keeps what it has learnt.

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
        began, training = time.monotonic(), self._train.underway
        if self._is_open and training and not training.wait(timeout):
            return False
        return self._runs.wait(
            None if timeout is None else max(0, began + timeout - time.monotonic())
        )

    def _ipython_display_(self) -> None:
        self.show()

    def _after_cell(self, *_: object) -> None:
        """The cell may have trained the model, or loaded other weights."""
        if self._drawn_weights and self._drawn_weights != self._session.weights.now():
            self._redraw()

    def _select(self, title: str) -> None:
        self._pages.selected_index = ["Compare", *self._tabs].index(title)

    def _stop_awaited(self) -> None:
        if cancel := quiet.current():
            cancel.set()

    def _build_layout(self) -> Any:
        self._pages.children = [self._view.box, *(tab.box for tab in self._tabs.values())]
        for index, title in enumerate(["Compare", *self._tabs]):
            self._pages.set_title(index, title)
        toolbar = row(
            [
                self._run,
                self._stop,
                self._controls.toggle,
                self._automatic,
                self._bar,
                self._status,
                self._stop_other,
            ]
        )
        parts = [
            row([self._heading, self._export]),
            self._exported,
            self._gpu,
            self._fault,
            self._controls.first_row,
            self._controls.more,
            toolbar,
            self._refusal,
            self._pages,
        ]
        return self._fallback.live(parts)

    def _on_change(self) -> None:
        if not self._automatic.value:
            return
        with self._drawing:
            # A long run must not end because a knob was touched.
            if running := "Train" if self._train.underway else self._runs.answering:
                self._is_run_due = True
                self._say(
                    f"{running} is still running. This setting is measured when it has finished.",
                    "quiet",
                )
                return
            self._compare(debounced=True)
            if self._pages.selected_index and self._runs.busy:
                self._say("This setting is being measured, on the Compare tab.", "quiet")

    def _say(self, words: str, kind: str) -> None:
        self._refusal.value = render("line", words, kind)

    def _compare(self, debounced: bool) -> None:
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
            # Another panel started it.
            if name == "Train" and self._train.underway and not self._runs.busy:
                running = "A training"
            if running == name:
                return
            if running:
                self._say(
                    f"{running} is still running, so {name} did not start. Wait, or press Stop.",
                    "warning",
                )
                return
            self._refusal.value, self._bars_drawn = "", -1
            self._show_busy(Progress("starting", 0))
            self._runs.request(task, name, debounced)

    def _show_busy(self, progress: Progress) -> None:
        self._stop.disabled, self._bar.layout.visibility = False, "visible"
        self._bar.value = progress.done
        self._set_status(progress.activity)

    def _show_idle(self) -> None:
        if training := self._train.underway:
            self._show_busy(training.progress)
            return
        self._stop.disabled, self._bar.layout.visibility, self._refusal.value = True, "hidden", ""
        self._set_status("")
        if self._is_run_due and not self._session.closed:
            self._is_run_due = False
            self._compare(debounced=False)

    def _on_training(self, training: KernelTraining) -> None:
        """A panel shows any panel's training as its own, unless it waits for it with a run."""
        with self._drawing:
            self._train.show(training)
            if training.is_underway:
                if training.session is self._session or not self._runs.busy:
                    self._show_busy(training.progress)
                return
            self._redraw()
            if not self._runs.busy:
                self._show_idle()

    def _show_config(self, config: Config) -> None:
        automatic, self._automatic.value = self._automatic.value, False
        self._controls.show(config)
        self._automatic.value = automatic

    def _apply(self, config: Config) -> None:
        self._show_config(config)
        self.run()

    def _on_progress(self, progress: Progress) -> None:
        self._bar.value = progress.done
        if progress.activity == quiet.WAITING:
            self._set_status(f"waiting for {awaited()}", is_waiting=True)
            return
        if progress.so_far is None:
            self._set_status(progress.activity)
            return
        so_far = progress.so_far()
        assert isinstance(so_far, Comparison)
        self._set_status(f"{progress.activity}, {so_far.seconds:.0f} s")
        bars = sum(trial.throughput is not None for trial in (so_far.baseline, *so_far.trials))
        has_verdict = all(
            trial.status != "cancelled" for trial in (so_far.baseline, *so_far.trials)
        )
        bars += has_verdict  # it is shown at once, and the time of the whole job follows
        if bars != self._bars_drawn or time.monotonic() - self._drawn_at > _REDRAW_SECONDS:
            waiting = [trial.config for trial in so_far.trials if trial.status == "cancelled"]
            name = ", ".join(wording.label(config, self._session.written) for config in waiting)
            is_told = has_verdict and not so_far.swept  # a sweep may go on
            self._view.say(
                summary([so_far]) if is_told else f"Measuring {name or _what_is_left(so_far)}…"
            )
            self._redraw(so_far)
            self._drawn_at, self._bars_drawn = time.monotonic(), bars

    def _on_idle(self, problem: Exception | None) -> None:
        with self._drawing:
            if self._runs.busy:  # a newer request came meanwhile
                return
            try:
                if problem or self._shows_a_run:
                    self._redraw()
            except Exception as error:  # noqa: BLE001 - it is shown below
                problem = problem or error
            if problem:
                self._view.show_error(problem)
                self._select("Compare")
            self._show_idle()

    def _set_status(self, words: str, is_waiting: bool = False) -> None:
        self._status.value = render("line", words, "quiet")
        self._stop_other.layout.display = None if is_waiting else "none"

    def _redraw(self, running: Comparison | None = None) -> None:
        with self._drawing:
            if not self._is_open:
                return
            own = [
                each for each in comparisons_of(self._session.results) if not each.is_of_versions
            ]
            self._shows_a_run = running is not None
            if not running:
                self._show_notices()
            self._view.draw(own, running, self._gpu_notices)
            if running:
                return
            tabs = [self._view.actions, *self._tabs.values()]
            self._view.actions.redraw([*self._gpu_notices, *(own[-1].warnings if own else ())])
            for tab in self._tabs.values():
                tab.redraw(self._gpu_notices)
            self._heading.value = render("verbatim", self._headline(), "quiet")
            answers = [answer for tab in tabs for answer in tab.shown]
            self._drawn_weights = (
                self._session.weights.now() if any(map(weights_of, answers)) else ""
            )
            blocks = self._static_blocks()
            notices = (
                [self._gpu.value, self._fault.value]
                if blocks
                else [render("line", _NOTHING, "quiet")]
            )
            self._fallback.update(
                [*notices, *blocks], str(Results([*own, *answers])) or _NOTHING, self._how_to_keep()
            )
            self._export.disabled = not blocks
            self._run.disabled = self._session.closed

    def _static_blocks(self) -> list[Rendered | str]:
        """Return what each tab shows, under the tab's name."""
        by_tab = {"Compare": [*self._view.blocks, *self._view.actions.blocks]}
        by_tab |= {title: tab.blocks for title, tab in self._tabs.items()}
        blocks: list[Rendered | str] = []
        for title, parts in by_tab.items():
            if parts:
                blocks += [render("tab_heading", title), *parts]
        return blocks

    def _headline(self) -> str:
        words = wording.subject(self._session.snapshot, self._session.machine)
        job = next((run.trial.job for run in self._view.rows[:1] if not run.mismatch), None)
        if not job:
            return words
        epochs = f"{job.epochs:,} epochs take" if (job.epochs or 1) > 1 else "an epoch takes"
        length = (
            wording.job_length(job) if job.epochs else f"about {wording.duration(job.later_epoch)}"
        )
        return f"{words} · as written, {epochs} {length}" + (
            f", without {', '.join(job.left_out)}" * bool(job.left_out)
        )

    def _how_to_keep(self) -> str:
        name = variable_holding(self._bench() or self)
        return (
            f"To keep it, run `{name}` in a new cell, or press Export report."
            if name
            else "Press Export report."
        )

    def _show_notices(self) -> None:
        self._gpu_notices = self._session.gpu_notices()
        notices = list(filter(None, [*self._gpu_notices, self._session.log.autosave_problem]))
        self._gpu.value = "".join(render("line", notice, "warning") for notice in notices)
        self._gpu.layout.display = None if notices else "none"
        self._fault.value = self._fault_html()
        self._fault.layout.display = None if self._fault.value else "none"

    def _fault_html(self) -> str:
        """It is no use tuning a model that cannot learn."""
        look = self._session.first_look
        if look is None or look.is_clean:
            return ""
        line = render("line", first_look.line(look), "warning")
        return line + render("traceback", look.details) if look.is_internal_error else line

    def _export_report(self) -> None:
        try:
            path = self._session.results.report(unused_name("workbench-report", ".html") + ".html")
            self._exported.value = render("line", f"Wrote {path}", "quiet")
        except Exception as error:  # noqa: BLE001 - a widget's callback would hide it
            self._exported.value = error_html(error, before="No report was written. ")
