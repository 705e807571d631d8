"""`Patches`: the winner's code under the last check, and the knobs to blame if it fails."""

import threading
from collections.abc import Sequence

from workbench.config import Config, changed
from workbench.measure.context import RunContext
from workbench.measure.internal_errors import raise_if_internal
from workbench.questions.code.run import OriginalRuns, code
from workbench.results.trial import Trial
from workbench.runner.process import Cancelled


class Patches:
    def __init__(self, context: RunContext, cancel: threading.Event) -> None:
        """Only `cancel` ends a check, and not the budget: a winner is of no use without code."""
        self.passed: dict[Config, str] = {}  # each setting that has passed, with its patch
        self._context = context
        self._cancel = cancel
        self._originals: OriginalRuns = []
        self._on_calls = Config()

    def always(self, on_calls: Config) -> None:
        """Have these knobs, which have passed by themselves, in every patch from now on."""
        self._on_calls = on_calls
        self.passed = {Config(): self.passed[on_calls]}

    def best_part(
        self, winner: Config, by_gain: Sequence[str], trial: Trial | None
    ) -> tuple[Config, dict[str, str]]:
        """Return what passes of the winner, and what was wrong with each knob that had to go.

        If the winner fails, its knobs are added one by one, in the order of `by_gain`.
        """
        winners_problem = self._problem(winner, trial)
        if not winners_problem:
            return winner, {}
        passing = Config()
        problems = {}
        for name in by_gain:
            with_it = changed(passing, **{name: getattr(winner, name)})
            problem = winners_problem if with_it == winner else self._problem(with_it, trial)
            if problem:
                problems[name] = problem
            else:
                passing = with_it
        return passing, problems

    def _problem(self, config: Config, trial: Trial | None) -> str:
        """Write the setting's patch and run it. Return what is wrong with it, or ""."""
        if config in self.passed:
            return ""
        whole = changed(config, **self._on_calls.to_dict())
        options = self._context.changed(config=whole).with_limits(cancel=self._cancel)
        written = code(
            options, self._context.within("running the patch", 1), trial, self._originals
        )
        if written.status == "cancelled":
            raise Cancelled
        raise_if_internal(written)
        if written.status == "ok":
            self.passed[config] = written.text
            return ""
        return written.refusal or f"no patch could be run ({written.message.rstrip('.')})"
