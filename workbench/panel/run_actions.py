"""The list of runs, and what can be done with the chosen one.

Its questions are answered right below.
"""

import dataclasses
from collections.abc import Callable

from workbench.config import Config
from workbench.panel.elements import button, dropdown, field, row, set_visible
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
        self._on_choice = on_choice
        self._is_listing = False
        self._is_removing = False
        self.picker = dropdown("Chosen run", layout={"width": "400px"}).add_class("wb-picker")
        self.picker.observe(self._on_index, "index")
        self.restore = button(
            "Restore",
            lambda: hooks.restore(self._config),
            "Set the controls to this run's settings",
        )
        self.remove = button("Remove", self._remove, "Remove this run from the results")
        self.undo = button("Undo", self._undo, "Bring back the run that was removed last")
        self.add_starter(
            "Show code",
            "The lines that keep this setting",
            lambda *_: self.session.code(self._config),
        )
        budget = field("for up to", f"{CHECK_BUDGET:g} s", width=140)
        self.add_starter(
            "Still learns?",
            "Train this setting beside yours, over three seeds",
            lambda workload, _: check_task(workload, self._config, budget=budget.value),
            budget,
        )
        starters = self.options.children
        self.options.children = [row(self.picker, self.restore, self.remove, self.undo, *starters)]

    @property
    def chosen(self) -> Row | None:
        return None if self.picker.index is None else self._runs[self.picker.index]

    @property
    def _config(self) -> Config:
        return self.chosen.trial.config if self.chosen else self.hooks.config()

    def offer(self, runs: list[Row]) -> None:
        """List the runs. The choice stays while they are the same."""
        is_same = [id(run.trial) for run in runs] == [id(run.trial) for run in self._runs]
        self._runs = runs
        if not is_same:
            self._is_listing = True
            try:
                labels = enumerate(short_labels(runs))
                self.picker.options = [(f"{at + 1}. {label}", at) for at, label in labels]
                self.picker.index = self._new_choice()
            finally:
                self._is_listing = False
        self.picker.disabled = not runs
        self.restore.disabled = self.remove.disabled = self.chosen is None
        set_visible(self.undo, self.session.log.can_undo)

    def _new_choice(self) -> int | None:
        """Return the index of the latest run, or of the knee of its sweep."""
        if not self._runs or self._is_removing:
            return None
        latest = self._runs[-1].result
        assert isinstance(latest, Comparison)
        knees = [id(each.points[each.knee]) for each in curves_of(latest) if each.knee is not None]
        for index, run in enumerate(self._runs):
            if id(run.trial) in knees:
                return index
        return len(self._runs) - 1

    def _on_index(self, _: object) -> None:
        if not self._is_listing:
            self._on_choice()

    def _topic(self, answer: Answer) -> object:
        return type(answer), answer.config

    def _is_in_view(self, answer: Answer) -> bool:
        configs = [run.trial.config for run in self._runs]
        if answer.config in configs:
            return answer.config == self._config
        # A call from code may ask about a setting that is no run, and has no other place.
        return answer is next(
            each for each in self.shown if each.kind == answer.kind and each.config not in configs
        )

    def _remove(self) -> None:
        """Remove the chosen run and choose none, so that a double click removes only one."""
        run = self.chosen
        if run is None:
            return
        assert isinstance(run.result, Comparison)
        others = [trial for trial in run.result.trials if trial is not run.trial]
        # Its baseline goes with its last run, or it would stay the reference of all bars.
        is_needed = others or len(comparisons_of(self.session.results)) == 1
        rest = dataclasses.replace(run.result, trials=others) if is_needed else None
        self._is_removing = True
        try:
            self.session.replace(run.result, rest)
        finally:
            self._is_removing = False

    def _undo(self) -> None:
        if self.session.log.can_undo:
            self.session.undo()
