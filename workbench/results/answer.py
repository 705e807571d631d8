"""What the results of every question but `compare` have in common."""

from dataclasses import dataclass, field

from workbench.config import Config
from workbench.results.base import MayFail, Result
from workbench.results.context import Machine, Snapshot
from workbench.results.trial import Status


@dataclass(frozen=True, kw_only=True)
class Answer(Result, MayFail):
    config: Config  # the setting that was examined
    snapshot: Snapshot
    machine: Machine
    started: str  # ISO 8601
    seconds: float
    status: Status = "ok"
    message: str = ""  # cause and remedy, unless the status is "ok"
    notes: list[str] = field(default_factory=list)  # what to know before trusting the numbers
    warnings: list[str] = field(default_factory=list)
