"""`Suspicion`: what may be wrong, and the remedy that would show it."""

from dataclasses import dataclass
from typing import Literal

from workbench.config import Config
from workbench.questions.debug.worker.findings import Where, new_finding
from workbench.questions.debug.worker.learning.scores import Score
from workbench.questions.debug.worker.learning.trials import Remedy, Run
from workbench.results.finding import Finding, Kind, Severity

_LOWER_LOSS = 0.75


@dataclass(frozen=True)
class Suspicion:
    kind: Kind
    name: str
    where: Where
    evidence: str
    advice: str
    change: str = ""
    remedy: Remedy | None = None
    # What must improve: the score; that or the loss; the score, from a stall; or nothing, if the fault is certain.
    shown_by: Literal["score", "loss", "stall", "nothing"] = "score"
    is_plain: bool = False  # it stands where no training can test it
    as_written: Remedy | None = None  # what makes a copy behave as the user's model does
    head: int | None = None  # the place of the output that it concerns
    column: int | None = None
    fix: Config | None = None
    severity: Severity = "error"

    def is_borne_out(self, old: Run, new: Run, head: int) -> bool:
        before, after = old.last(head), new.last(head)
        if self.shown_by == "stall":
            return after.is_clearly_better_than(before) and before.skill < after.skill / 2
        is_lower = new.logs.get("loss", 1) < _LOWER_LOSS * old.logs.get("loss", 0) and not after.is_worse_than(before)
        return (
            self.shown_by == "nothing" or after.is_clearly_better_than(before) or (self.shown_by == "loss" and is_lower)
        )

    def finding(self, figures: str = "") -> Finding:
        message = " ".join(filter(None, [self.evidence, self.advice, figures]))
        fields = {"change": self.change, "column": self.column, "fix": self.fix, "severity": self.severity}
        return new_finding(self.kind, self.name, self.where, message, **fields)


def from_to(before: Score, after: Score) -> str:
    return f"{before.metric} {before.shown(before.value)} → {after.shown(after.value)}"
