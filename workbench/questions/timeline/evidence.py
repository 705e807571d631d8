"""What the rules in `rules/script/` look at, and the remedy that they propose."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from workbench.capture.workload import Workload
from workbench.config import Config
from workbench.dry_run.timing.record import Place
from workbench.measure.script_time import ScriptTimer, TimedScript, side_by_side
from workbench.protocol.patch import Patch
from workbench.protocol.patching import patch_between
from workbench.protocol.rules import Evidence
from workbench.questions.code.record import Code
from workbench.questions.remedies.run import CustomRemedy, RemedyRunner
from workbench.results.finding import Finding, saying
from workbench.results.finding_kinds import Severity
from workbench.views.wording import duration

_LEAST_SECONDS = 1.0
# Shares of the script's time without its imports.
_WORTH_A_NOTE = 0.1
_SEVERE = 0.3


@dataclass(frozen=True)
class ScriptTimings(Evidence):
    """The lines of a whole script."""

    folder = "script"

    timed: TimedScript

    def places(self, *methods: str) -> list[Place]:
        """Return the lines that call these methods of Keras, the longest first."""
        amounts = self.timed.amounts
        found = [at for at in amounts if at.method in methods]
        return sorted(found, key=lambda at: -amounts[at].seconds)

    def severity(self, seconds: float) -> Severity | None:
        """Return how bad a cost of this length is, or None if it is too short to report."""
        if seconds < max(_LEAST_SECONDS, _WORTH_A_NOTE * self.timed.own_seconds):
            return None
        return "warning" if seconds >= _SEVERE * self.timed.own_seconds else "info"

    def cost(self, seconds: float) -> str:
        """Return the seconds as in "31 s, 74% of the script"."""
        return f"{duration(seconds)}, {self.timed.time.share(seconds):.0%} of the script"


# Given the script before and after an edit: a sentence on the gain, or "" if there is none.
Judge = Callable[[TimedScript, TimedScript], str]


def saves_time(before: TimedScript, after: TimedScript) -> str:
    if before.time.left_out or after.time.left_out:
        return "Its gain is unknown, since the script was not timed to its end."
    if after.time.total >= before.time.total:
        return ""
    seconds = duration(after.time.total)
    return f"With this change the script took {seconds} instead of {duration(before.time.total)}."


@dataclass(eq=False)
class ScriptEdit(CustomRemedy):
    """Knobs on calls, or new texts of the user's sources. It must keep the results, and is timed.

    Findings can share one. The first of them gets the patch.
    """

    timed: TimedScript
    knobs: Config = field(default_factory=Config)
    texts: Mapping[str, str] = field(default_factory=dict)
    judge: Judge = saves_time
    after: TimedScript | None = None  # the patched script, once that has helped
    _has_helped: bool | None = None

    def try_out(self, finding: Finding, runner: RemedyRunner) -> Finding:
        fix = self.knobs if self.knobs != Config() else None
        if self._has_helped is not None:
            if not self._has_helped:
                return finding
            return saying(finding, "The change above covers it.", fix=fix, change="")
        self._has_helped = False
        checked = self._checked(runner)
        patch = checked.text
        if checked.status != "ok":
            return saying(finding, checked.message)
        assert isinstance(patch, Patch)
        if not patch.sources:  # its remarks say why
            return saying(finding, *patch.remarks)
        context = runner.context
        after = ScriptTimer(context, self.timed.plan).run(patch.sources, (context.done + 1) / 2)
        if failure := after.failure_unlike(self.timed):
            return saying(finding, f"The patch was run and is withheld, since {failure}.")
        before, after = side_by_side(self.timed, after)
        gain = self.judge(before, after)
        if not gain:
            return saying(finding, "The usual remedy was run, and did not help.", change="")
        self._has_helped = True
        self.after = after
        return saying(finding, gain, fix=fix, change=patch, is_checked=True)

    def _checked(self, runner: RemedyRunner) -> Code:
        if not self.texts:
            return runner.code_for(self.knobs)
        origins = Workload.open(runner.context.workload.folder).origins
        patch = patch_between(origins, self.timed.record.sources | origins.sources, self.texts)
        return runner.last_check(patch, keeps_results=True)
