"""`Review`: the time of a script before and after one checked patch, and why."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from workbench.questions.tune.record import Tuning
from workbench.results.answer import Answer
from workbench.results.finding import Finding
from workbench.results.script_time import ScriptTime


@dataclass(frozen=True, kw_only=True)
class FullRun:
    """One version of the script, run at full length."""

    seconds: float
    # What its last `fit` logged and its last `evaluate` gave. None if that is not finite.
    scores: dict[str, float | None] = field(default_factory=dict)
    printed: str = ""  # the last line that the script printed

    _POSITIVE: ClassVar = ("seconds",)


@dataclass(frozen=True, kw_only=True)
class Review(Answer):
    """What `Workbench.review` returns: what is wrong or slow, and one patch that was checked.

    Attributes:
        findings: A `Finding` for each fault in learning, with its remedy. Without a fault, one for
            each cause of slowness, with the seconds that the patch `saves` there, the largest
            first.
        seconds_before: The time of the whole script as written, or for live objects of this fit.
            None if it was not timed.
        seconds_after: The same with the patch, or None without one.
        speedup: The one over the other, or None.
        code: The patch, which leaves the results as they are; or "" if there is none.
        has_fault: Whether the model learns wrongly. There is then no `code`.
        is_upper_bound: Whether the times count every epoch of a training that can stop early,
            since no run got as far as its stop.
        subject: What the two times are of: the script's name, or "this fit".
        checked: Sentences on what was checked.
        not_tried: Sentences on what was not tried, and might gain more.
        suggests_recipe: Whether a shorter training is likely to reach the same score.
        full_runs: With `confirm`, the original and the patched script at full length, each with its
            `seconds`, its `scores` and the last line that it `printed`. The two times above are
            then theirs.
        script, patched_script: The `parts` of both versions, as in a `Timeline`.
        tuning: The `Tuning` of the search among the knobs, or None if there was none.
        is_confirmed: Whether the patched script was timed, and each knob's gain measured afresh.
        budget: The time that it was given, in seconds.
        kind: "review", its name in a results file.
        status, message: "ok", or else how the run ended, with the cause and the remedy.
        notes, warnings: What to know before trusting the numbers.
        details: The worker's traceback and log after a failure. It is never saved.

    Example:
        ```python
        review = bench.review(budget=30)
        print(review.seconds_before, review.seconds_after, review.code)
        ```
    """

    kind: Literal["review"] = field(default="review", repr=False)
    budget: float
    subject: str = ""
    findings: list[Finding] = field(default_factory=list)
    seconds_before: float | None = None
    seconds_after: float | None = None
    code: str = ""
    checked: list[str] = field(default_factory=list)
    not_tried: list[str] = field(default_factory=list)
    suggests_recipe: bool = False
    full_runs: list[FullRun] = field(default_factory=list)
    script: ScriptTime | None = field(default=None, repr=False)
    patched_script: ScriptTime | None = field(default=None, repr=False)
    tuning: Tuning | None = field(default=None, repr=False)
    is_confirmed: bool = False

    _POSITIVE: ClassVar = ("seconds_before", "seconds_after")

    @property
    def speedup(self) -> float | None:
        if self.seconds_before and self.seconds_after:
            return self.seconds_before / self.seconds_after
        return None

    @property
    def is_upper_bound(self) -> bool:
        baseline = self.tuning.baseline if self.tuning else None
        whole = self.script or (baseline.job if baseline else None)
        return bool(whole and whole.is_upper_bound and not self.full_runs)

    @property
    def has_fault(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings)
