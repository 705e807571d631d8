"""`Tuning`: the best setting found, and what each of its knobs is worth."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from workbench.questions.check.record import Check
from workbench.results.answer import Answer
from workbench.results.base import UNSAVED
from workbench.results.script_time import ScriptTime
from workbench.results.step_times import Split
from workbench.results.trial import Trial


@dataclass(frozen=True, kw_only=True)
class Tuning(Answer):
    """What `Workbench.tune` returns: the fastest setting found, and what each knob is worth.

    Attributes:
        best: The winner's `Trial`; its `config` is the setting to use. It is the baseline if
            nothing was faster, and None if the baseline was not measured or is above `max_memory`.
        speedup: What the winner is promised to gain: on the whole script, or for live objects on
            this fit. None without a winner.
        interval: The low and high ends of that gain.
        script, patched_script: The script's `total` seconds and `parts` before and after the patch,
            as in a `Timeline`. None for live objects.
        script_interval: The `interval`, if that is the script's.
        baseline: The `Trial` of the code as written, or None if it was not measured.
        trials: The latest `Trial` of each setting that was tried. Those of the search are rough.
        front: The trials that no other beats in both speed and memory, from the smallest peak on.
        contributions: For each knob of the winner, the speed of the job with it over that without
            it.
        contribution_intervals: The 95% interval of each contribution that has one.
        break_even_step: The step from which the winner has made up for its longer start, or None
            without a winner.
        code: The lines that apply the winner, or "" without one. They have passed the last check.
        is_confirmed: Whether the winner was measured again in fresh workers. It is never saved.
        checks: A `Check` for each faster setting that changes learning and was checked.
        split: The seconds of a step's parts, which decided the order of the search.
        untried: The knobs with values that the budget left no time for.
        left_to_try: The knobs that change learning and were not allowed, of `batch_size` and
            `precision`.
        budget: The time that the search was given, in seconds.
        max_memory: The memory limit in bytes, or None.
        kind: "tuning", its name in a results file.
        status, message: "ok", or else how the run ended, with the cause and the remedy.
        notes, warnings: What to know before trusting the numbers.
        details: The worker's traceback and log after a failure. It is never saved.

    Example:
        ```python
        tuning = bench.tune(budget=20, knobs={"steps_per_execution": [8]})
        print(tuning.contributions, tuning.code)
        ```
    """

    kind: Literal["tuning"] = field(default="tuning", repr=False)
    budget: float
    max_memory: int | None = None
    baseline: Trial | None = None
    best: Trial | None = None
    trials: list[Trial] = field(default_factory=list)
    contributions: dict[str, float] = field(default_factory=dict)
    contribution_intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    break_even_step: int | None = None
    split: Split | None = None
    checks: list[Check] = field(default_factory=list)
    code: str = ""
    script: ScriptTime | None = None
    patched_script: ScriptTime | None = None
    script_interval: tuple[float, float] | None = field(default=None, repr=False)
    untried: list[str] = field(default_factory=list)
    left_to_try: list[str] = field(default_factory=list)
    is_confirmed: bool = field(default=False, repr=False, compare=False, metadata=UNSAVED)

    _POSITIVE: ClassVar = ("script_interval",)

    @property
    def speedup(self) -> float | None:
        if self.script and self.patched_script and self.patched_script.total:
            return self.script.total / self.patched_script.total
        if self.best and self.best.config.to_dict():
            return self.best.job_speedup or self.best.speedup
        return None

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.script_interval or not (self.best and self.speedup):
            return self.script_interval
        return self.best.job_interval or self.best.interval

    @property
    def front(self) -> list[Trial]:
        """The Pareto front: the trials that none beats in both speed and memory, smallest first."""
        measured = [each for each in (self.baseline, *self.trials) if each and each.peak]
        front = []
        fastest = 0.0
        for trial in sorted(measured, key=lambda trial: (trial.peak, -(trial.speedup or 0))):
            if trial.speedup and trial.speedup > fastest:
                front.append(trial)
                fastest = trial.speedup
        return front
