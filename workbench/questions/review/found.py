"""`Found`: what the steps of a review have shown so far. That is kept if it is stopped."""

from dataclasses import dataclass, field
from typing import NamedTuple

from workbench.measure.script_time import TimedScript
from workbench.questions.diagnose.record import NO_LEARNING, Diagnosis
from workbench.questions.review.record import FullRun
from workbench.questions.tune.record import Tuning
from workbench.results.finding import Finding
from workbench.results.trial import Trial, overall_speedup

_PROMISING = 1.2  # times as fast as a whole job, in the search's rough turns


class MendedLine(NamedTuple):
    finding: Finding  # at its line in the script as written
    saves: float  # seconds
    checked: str  # a sentence


@dataclass
class Found:
    as_written: TimedScript | None = None
    costs: list[Finding] = field(default_factory=list)  # what the timeline's rules make of it
    learning: Diagnosis | None = None
    mended: list[MendedLine] = field(default_factory=list)
    texts: dict[str, str] = field(default_factory=dict)  # of the sources with those lines mended
    with_texts: TimedScript | None = None
    tuning: Tuning | None = None
    needs_no_knobs: bool = False  # Keras takes too little of the script for them to matter
    full_runs: list[FullRun] = field(default_factory=list)
    withheld: str = ""  # a sentence on why the full runs speak against the patch

    @property
    def unproven(self) -> Trial | None:
        """A setting that seemed much faster in a search that ended without a winner."""
        tuning = self.tuning
        if not (tuning and tuning.status == "ok" and tuning.best == tuning.baseline):
            return None
        measured = [each for each in tuning.trials if each.status == "ok"]
        fastest = max(measured, key=overall_speedup, default=None)
        return fastest if fastest and overall_speedup(fastest) > _PROMISING else None

    @property
    def faults(self) -> list[Finding]:
        """The errors in learning, but for a stall that neither a cause nor a remedy explains.

        Such a model may only need longer, or be a trial on made-up data, and speed helps both.
        """
        findings = self.learning.findings if self.learning else []
        errors = [each for each in findings if each.severity == "error"]
        return [each for each in errors if each.kind != NO_LEARNING or each.change or each.fix]
