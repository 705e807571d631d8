"""The list of runs, and what can be done with the chosen one.

Its questions are answered right below.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from workbench.config import Config
from workbench.measure.options import Task, WorkloadInfo
from workbench.panel.controls import button, dropdown, field, row
from workbench.panel.tab import PanelHooks, Tab
from workbench.questions.check.run import CHECK_BUDGET, check_task
from workbench.questions.compare.curves import curves_of
from workbench.questions.compare.record import Comparison
from workbench.questions.compare.view import comparisons_of
from workbench.results.answer import Answer
from workbench.views.rows import Row, short_labels


class RunActions(Tab):
    def __init__(self, hooks: PanelHooks, on_choice: Callable[[], None]) -> None:
        super().__init__(hooks, "Run", {"check", "code"})
        self._runs: list[Row] = []
        self._is_listing = self._is_removing = False
        self.picker = dropdown("Chosen run", layout={"width": "400px"}).add_class("wb-picker")
        self.picker.observe(lambda _: None if self._is_listing else on_choice(), "index")
        self.restore = button(
            "Restore",
            lambda: hooks.restore(self._config),
            "Set the controls to this run's settings",
        )
        self.remove = button("Remove", self._remove, "Remove this run from the results")
        self.undo = button("Undo", self._undo, "Bring back the run that was removed last")
        budget = field("for up to", f"{CHECK_BUDGET:g} s", width=140)

        def check(workload: WorkloadInfo, _: Config) -> Task[Any]:
            return check_task(workload, self._config, budget=budget.value)

        self.add_starter(
            "Show code",
            "The lines that keep this setting",
            lambda *_: hooks.session.code(self._config),
        )
        self.add_starter(
            "Still learns?", "Train this setting beside yours, over three seeds", check, budget
        )
        self.options.children = [
            row([self.picker, self.restore, self.remove, self.undo, *self.options.children])
        ]

    @property
    def chosen(self) -> Row | None:
        return None if self.picker.index is None else self._runs[self.picker.index]

    @property
    def _config(self) -> Config:
        return self.chosen.trial.config if self.chosen else self.hooks.config()

    def offer(self, runs: list[Row]) -> None:
        """The choice stays while the runs do.

        Otherwise it moves to the latest, or to the knee of that one's sweep.
        """
        is_same = [id(run.trial) for run in runs] == [id(run.trial) for run in self._runs]
        self._runs = runs
        if not is_same:
            self._list(runs)
        self.picker.disabled = not runs
        self.restore.disabled = self.remove.disabled = self.chosen is None
        self.undo.layout.display = None if self.hooks.session.log.can_undo else "none"

    def _list(self, runs: list[Row]) -> None:
        curves = (
            curves_of(runs[-1].result) if runs and isinstance(runs[-1].result, Comparison) else []
        )
        knees = [id(curve.points[curve.knee]) for curve in curves if curve.knee is not None]
        at_knee = [place for place, run in enumerate(runs) if id(run.trial) in knees]
        self._is_listing = True
        try:
            self.picker.options = [
                (f"{at + 1}. {label}", at) for at, label in enumerate(short_labels(runs))
            ]
            self.picker.index = (
                (at_knee or [len(runs) - 1])[0] if runs and not self._is_removing else None
            )
        finally:
            self._is_listing = False

    def _topic(self, answer: Answer) -> object:
        return type(answer), answer.config

    def _is_in_view(self, answer: Answer) -> bool:
        """One about a setting that is no run, as a call from code may give, has no other place."""
        configs = [run.trial.config for run in self._runs]
        unlisted = [
            each for each in self.shown if each.kind == answer.kind and each.config not in configs
        ]
        return (answer.config in configs and answer.config == self._config) or any(
            x is answer for x in unlisted[:1]
        )

    def _remove(self) -> None:
        """Afterwards no run is chosen, so the second click of a double click removes nothing."""
        run, session = self.chosen, self.hooks.session
        if run is None:
            return
        assert isinstance(run.result, Comparison)
        others = [trial for trial in run.result.trials if trial is not run.trial]
        # Its baseline goes with its last run, or it would stay the reference of all bars.
        is_needed = others or len(comparisons_of(session.results)) == 1
        self._is_removing = True
        try:
            session.replace(
                run.result, dataclasses.replace(run.result, trials=others) if is_needed else None
            )
        finally:
            self._is_removing = False

    def _undo(self) -> None:
        if self.hooks.session.log.can_undo:
            self.hooks.session.undo()
