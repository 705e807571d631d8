"""`Comparison`: what `compare` and `sweep` return."""

from dataclasses import dataclass, field
from typing import Literal

from workbench.results.base import UNSAVED, Result
from workbench.results.context import Machine, Snapshot
from workbench.results.trial import Trial


@dataclass(frozen=True, kw_only=True)
class Comparison(Result):
    """Trials against the code as written, in the order asked."""

    kind: Literal["comparison"] = field(default="comparison", repr=False)
    baseline: Trial
    trials: list[Trial]
    machine: Machine
    started: str  # ISO 8601
    seconds: float
    warnings: list[str] = field(default_factory=list)
    worked_for_chief: bool = field(default=False, repr=False, compare=False, metadata=UNSAVED)  # in a real cluster

    @property
    def is_of_versions(self) -> bool:
        """Whether the baseline is another version of the code."""
        return any(trial.snapshot.id != self.baseline.snapshot.id for trial in self.trials)

    @property
    def snapshot(self) -> Snapshot:
        return self.baseline.snapshot
