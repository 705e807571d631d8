"""`Suspicion`: what may be wrong, and the remedy that would show it."""

from dataclasses import dataclass

from workbench.config import Config
from workbench.questions.debug.evidence import ShownBy
from workbench.questions.debug.worker.edits import Edit
from workbench.questions.debug.worker.findings import Where, new_finding
from workbench.questions.debug.worker.learning.trials import Remedy
from workbench.results.finding import Finding, FindingKind, Severity


@dataclass(frozen=True)
class Suspicion:
    kind: FindingKind
    name: str
    where: Where
    evidence: str
    advice: str
    edit: Edit | None = None  # the advice as a change to the user's source
    remedy: Remedy | None = None  # the advice as a change to a copy
    shown_by: ShownBy = "score"
    is_plain: bool = False  # it stands where no training can test it
    as_written: Remedy | None = None  # what makes a copy behave as the user's model does
    head: int | None = None  # the place of the output that it concerns
    column: int | None = None
    fix: Config | None = None
    severity: Severity = "error"

    def finding(self) -> Finding:
        message = f"{self.evidence} {self.advice}"
        fields = {"column": self.column, "fix": self.fix, "severity": self.severity}
        return new_finding(self.kind, self.name, self.where, message, **fields)
