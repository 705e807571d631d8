"""What a short training must show to bear a remedy out.

A copy of the model and the patched script are judged alike.
"""

import math
from dataclasses import dataclass
from typing import Literal

from workbench.results.finding import FindingKind

# What must improve: the score; that or the loss; the score, from a stall; or nothing, if the fault
# is certain.
ShownBy = Literal["score", "loss", "stall", "nothing"]
_LOWER_LOSS = 0.75


@dataclass(frozen=True)
class Score:
    is_accuracy: bool  # else the value is the mean absolute error
    value: float
    constant: float  # the value of the best prediction that ignores the inputs
    # The share of a constant's squared error that is gone; for classes, of their probabilities.
    skill: float
    correlation: float
    rows: int

    @property
    def metric(self) -> str:
        return "accuracy" if self.is_accuracy else "mean absolute error"

    def shown(self, value: float) -> str:
        return (
            f"{value:.2f}"
            if self.is_accuracy
            else f"{value:,.3g}"
            if math.isfinite(value)
            else "NaN"
        )

    def is_clearly_better_than(self, old: "Score") -> bool:
        if self.skill < 0.05:
            return False
        if self._has_left_the_stall_of(old):
            return True
        if not self.is_accuracy:
            return self.value < 0.7 * old.value and old.value - self.value > 0.08 * self.constant
        is_surer = self.skill - old.skill > max(
            0.15, 0.4 * (1 - old.skill)
        ) and not self.is_worse_than(old)
        return is_surer or self.value - old.value > max(0.05, 1.5 / math.sqrt(self.rows))

    def _has_left_the_stall_of(self, old: "Score") -> bool:
        """With noisy labels, even the best model gains little accuracy over a constant."""
        is_sure = self.correlation > max(5 / math.sqrt(self.rows), 2 * old.correlation)
        return is_sure and old.skill < 0.03 and self.skill > 0.12 and not self.is_worse_than(old)

    def is_worse_than(self, old: "Score") -> bool:
        return self.value < old.value - 0.02 if self.is_accuracy else self.value > 1.05 * old.value


@dataclass(frozen=True)
class TrainingScore:
    """Where a short training ended, for one output of the model."""

    score: Score
    logs: dict[str, float]  # the user's own, over the last steps
    curve: list[tuple[int, float]]  # steps, each with the score's value


@dataclass(frozen=True)
class Expectation:
    """The training as written, which one with the remedy must beat in as many steps."""

    kind: FindingKind
    shown_by: ShownBy
    head: int  # among the outputs that have a score
    steps: int
    before: TrainingScore

    def is_met_by(self, outcome: TrainingScore) -> bool:
        before, after = self.before.score, outcome.score
        if self.shown_by == "nothing":
            return math.isfinite(outcome.logs.get("loss", 0))
        if self.shown_by == "stall":
            return after.is_clearly_better_than(before) and before.skill < after.skill / 2
        if after.is_clearly_better_than(before):
            return True
        is_lower = outcome.logs.get("loss", 1) < _LOWER_LOSS * self.before.logs.get("loss", 0)
        return self.shown_by == "loss" and is_lower and not after.is_worse_than(before)

    def sentence(self, remedy: str, outcome: TrainingScore) -> str:
        return f"After {self.steps:,} steps each way: with {remedy}, {self.figures(outcome)}."

    def figures(self, outcome: TrainingScore) -> str:
        old, new = self.before.logs, outcome.logs

        def of(name: str) -> str:
            return f"{name} {old[name]:.3g} → {new[name]:.3g}"

        shared = old.keys() & new.keys()
        is_of_a_metric = self.kind == "broadcast" and self.shown_by == "nothing"
        if is_of_a_metric and (names := shared - {"loss"}):
            return of(max(names, key=lambda name: abs(old[name] - new[name])))
        before, after = self.before.score, outcome.score
        scores = f"{before.metric} {before.shown(before.value)} → {after.shown(after.value)}"
        is_clear = after.is_clearly_better_than(before) and abs(after.value - before.value) > 0.05
        if is_clear or "loss" not in shared:
            return scores
        return f"{scores}, and {of('loss')}"
