"""`Tuning`: the best setting found, and what each of its knobs is worth."""

from dataclasses import dataclass, field
from typing import Literal

from workbench.questions.check.record import Check
from workbench.results.answer import Answer
from workbench.results.step_times import Split
from workbench.results.trial import Trial


@dataclass(frozen=True, kw_only=True)
class Tuning(Answer):
    kind: Literal["tuning"] = field(default="tuning", repr=False)
    budget: float
    max_memory: int | None = None
    baseline: Trial | None = None
    best: Trial | None = None  # the baseline if nothing beats it; None if not even that was measured, or fits
    trials: list[Trial] = field(default_factory=list)  # each setting that was tried, with its latest measurement
    contributions: dict[str, float] = field(default_factory=dict)  # knob -> speed with it over speed without it
    contribution_intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    break_even_step: int | None = None  # from here on, the longer start has paid off
    split: Split | None = None  # that ordered the search
    checks: list[Check] = field(default_factory=list)
    code: str = ""

    @property
    def front(self) -> list[Trial]:
        """The trials that no other beats in both speed and memory, from the smallest on."""
        measured = [trial for trial in (self.baseline, *self.trials) if trial and trial.speedup and trial.peak]
        front: list[Trial] = []
        for trial in sorted(measured, key=lambda trial: (trial.peak, -(trial.speedup or 0))):
            if not front or (trial.speedup or 0) > (front[-1].speedup or 0):
                front.append(trial)
        return front
