"""`ScriptTuning`: the script around the training. It rewrites calls, and times the whole gain."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import replace

from workbench.config import Config, changed
from workbench.config.knobs import KNOBS
from workbench.config.on_calls import ON_CALLS
from workbench.dry_run.record import ON_BATCH
from workbench.dry_run.timing.record import Amounts, Place
from workbench.measure.context import RunContext
from workbench.measure.deadline import Deadline
from workbench.measure.largest_training import Survey, survey
from workbench.measure.script_time import ScriptTimer, TimedScript, side_by_side
from workbench.measure.statistics import DRIFT_SPREAD, Measurement, with_error
from workbench.protocol.patch import Patch
from workbench.questions.timeline.run import knobs_for
from workbench.questions.tune.patches import Patches
from workbench.questions.tune.space import Knobs, read_knobs
from workbench.results.trial import Trial

# Each of three kinds of run of the script may take this share of the budget. The budget grows by
# what they take beyond that, and a short one is all for the search, which finds less in less time.
_SHARE = 0.12
_FOR_THE_SEARCH = 60.0  # seconds
_SHARE_IF_TIMED = 0.25


class ScriptTuning:
    def __init__(
        self,
        context: RunContext,
        deadline: Deadline,
        knobs: Knobs,
        timed: TimedScript | None = None,
    ) -> None:
        self.survey = Survey()
        self.on_calls = Config()  # the knobs on calls that have passed the last check
        self.after: TimedScript | None = None
        self._context = context
        self._deadline = deadline
        self._knobs = knobs
        spare = max(0.0, deadline.budget - _FOR_THE_SEARCH)
        self._free = min(_SHARE * deadline.budget, spare / 3)  # seconds, for each kind of run
        self._timed = timed
        if timed:  # the caller has a budget of its own to keep
            self._free = _SHARE_IF_TIMED * deadline.budget
        self._kept = 0.0  # seconds, for timing the patched script
        self.beyond_budget = 0.0  # the seconds by which the budget has grown
        self._has_timed_step_knobs = False

    @property
    def before(self) -> TimedScript | None:
        return self.survey.timed

    def look(self) -> None:
        """Time the script, and turn to its largest training."""
        is_choice = not read_knobs(None).keys() <= self._knobs.keys()
        names_step_knobs = is_choice and bool(self._knobs.keys() - set(ON_CALLS))
        with self._off_the_clock(self._free):
            self.survey = survey(self._context, 0.0, names_step_knobs, self._timed)
        if self.before:
            self._kept = min(self._free, self.before.record.spent)
            self._deadline.end -= self._kept

    def rewrite_calls(self, patches: Patches) -> None:
        """Have every patch rewrite the calls too, as far as that passes the last check."""
        wanted = self._wanted_on_calls()
        if wanted == Config():
            return
        with self._off_the_clock(self._free):
            passing, problems = patches.best_part(wanted, list(wanted.to_dict()), None)
        for name, problem in problems.items():
            self._context.notes.append(f"The last check dropped {name}: with it, {problem}.")
        patch = patches.passed.get(passing)
        if isinstance(patch, Patch) and patch.sources:
            self.on_calls = passing
            patches.always(passing)
        elif isinstance(patch, Patch):  # its remarks say why no call can be rewritten
            self._context.notes += patch.remarks

    def _wanted_on_calls(self) -> Config:
        if not self.before:
            return Config()
        proposed = knobs_for(self.before).to_dict()
        wanted = {}
        for name in ON_CALLS:
            if given := self._knobs.get(name):
                wanted[name] = given[0]
            elif name in self._knobs and name in proposed:
                wanted[name] = proposed[name]
        return Config(**wanted)

    def time_patched(self, patches: Patches, on_the_step: Config) -> None:
        patch = patches.passed.get(on_the_step)
        self._has_timed_step_knobs = on_the_step != Config()
        self._deadline.end += self._kept
        if self.before and isinstance(patch, Patch) and patch.sources and not patch.needs_a_hand:
            self._context.end_workers()
            timer = ScriptTimer(self._context, self.before.plan)
            with self._off_the_clock(self._kept):
                after = timer.run(patch.sources, self._context.done)
            learns_alike = not any(KNOBS[name].changes_learning for name in on_the_step.to_dict())
            before, self.after = side_by_side(self.before, after, learns_alike)
            self.survey = replace(self.survey, timed=before)

    @contextlib.contextmanager
    def _off_the_clock(self, free: float) -> Iterator[None]:
        """Run a block that the deadline does not end, and that costs it `free` seconds at most."""
        reserved = self._deadline.reserved
        began = time.monotonic()
        self._deadline.reserved = -math.inf
        try:
            yield
        finally:
            beyond = max(0.0, time.monotonic() - began - free)
            self._deadline.reserved = reserved
            self._deadline.end += beyond
            self.beyond_budget += beyond

    def patched(self, winner: Trial | None) -> TimedScript | None:
        """Return the patched script's time. `winner` has the knobs on the training's step.

        It is that of the timed run, unless that run cannot show the gain. Then each line's time
        is divided by its own gain: the training's is that of the bursts.
        """
        before = self.before
        after = self.after
        if not before:
            return None
        is_of_winner = bool(winner) == self._has_timed_step_knobs
        if after and is_of_winner and self._shows_the_gain(before, after, winner):
            return after
        gains = _gains_of_calls(before, after) if after and self.on_calls != Config() else {}
        training = self.survey.training
        if winner and training:
            gains[training] = winner.job_speedup or winner.speedup or 1.0
        if not gains:
            return None
        return before.with_amounts({at: _faster(before.amounts[at], gains[at]) for at in gains})

    def _shows_the_gain(
        self, before: TimedScript, after: TimedScript, winner: Trial | None
    ) -> bool:
        if before.record.left_out or after.record.left_out:
            return False  # each run made as many rounds as it had time for
        old, new = before.record.ending, after.record.ending
        if not (old and new and old.kind == new.kind != "late"):
            return False
        knobs = winner.config.to_dict() if winner else {}
        # A cache fills only in whole epochs, and a dry run trains on one device.
        needs_more = {"cache"} if after.record.cut_epochs else set()
        return not any(name in needs_more or _is_of_several_devices(name) for name in knobs)

    def setting(self, on_the_step: Config) -> Config:
        return changed(on_the_step, **self.on_calls.to_dict())


def _is_of_several_devices(name: str) -> bool:
    return name == "pins" or (KNOBS[name].of_process and KNOBS[name].changes_learning)


def _gains_of_calls(before: TimedScript, after: TimedScript) -> dict[Place, float]:
    """Return how many times as fast the rewritten calls are, from the time of one call."""
    small = [at for at in before.amounts if before.has_small_calls(at)]
    direct = [at for at in after.amounts if at.method in ON_BATCH.values()]
    if not (small and direct):
        return {}
    return dict.fromkeys(small, _each_call(before, small) / _each_call(after, direct))


def _each_call(timed: TimedScript, places: list[Place]) -> float:
    amounts = [timed.amounts[at] for at in places]
    return sum(each.seconds for each in amounts) / sum(each.calls for each in amounts)


def _faster(amounts: Amounts, gain: float) -> Amounts:
    seconds = amounts.seconds / gain
    parts = {name: getattr(amounts, name) / gain for name in ("less", "more", "in_epochs")}
    return replace(amounts, seconds=seconds, scaled=seconds, **parts)


def script_ratio(before: TimedScript, after: TimedScript) -> Measurement:
    """Return how many times as fast the patched script is.

    The two ran at different moments, so the machine's drift counts for each run's changed lines.
    """
    unchanged = before.importing + sum(
        each.seconds for each in after.amounts.values() if _is_among(each, before)
    )
    shares = [1 - unchanged / timed.time.total for timed in (before, after)]
    error = math.hypot(*(2 * DRIFT_SPREAD * share for share in shares))
    return with_error(before.time.total / after.time.total, error)


def _is_among(amounts: Amounts, timed: TimedScript) -> bool:
    return any(amounts is each for each in timed.amounts.values())
