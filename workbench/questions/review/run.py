"""Run `review`: time the script, see that it learns, mend its slow lines, and tune the rest."""

import contextlib
import functools
import math
from dataclasses import replace

from workbench.capture.workload import Workload
from workbench.config.values import duration, flag, read_argument
from workbench.dry_run.timing.record import TimingPlan
from workbench.errors import BadValueError
from workbench.measure import workers
from workbench.measure.arguments import read_options
from workbench.measure.client import RunFailed
from workbench.measure.context import RunContext
from workbench.measure.internal_errors import raise_if_internal
from workbench.measure.largest_training import BRIEFLY
from workbench.measure.options import OnProgress, Progress, RunOptions, Task, WorkloadInfo
from workbench.measure.script_time import ScriptTimer, TimedScript
from workbench.measure.snapshots import snapshot_with
from workbench.protocol.messages import Failure
from workbench.questions.debug.run import check_learning
from workbench.questions.review.found import Found, MendedLine
from workbench.questions.review.record import FullRun, Review
from workbench.questions.review.result import patch_of, review_of
from workbench.questions.timeline.run import hypotheses_on, mended_line, report_ending
from workbench.questions.tune.run import Known, tune_known_script
from workbench.results.answer import Answer
from workbench.results.script_time import ScriptTime
from workbench.runner.scratch import remove_folder

REVIEW_BUDGET = 120.0  # seconds
# Shares of the budget.
_FOR_TIMING = 1 / 6
_FOR_LEARNING = 1 / 20
_AFTER_TUNING = 0.07  # the last check and the fresh turns may overrun the search's deadline
_LEAST_TUNING = 15.0  # seconds
_SHORT_SEARCH = 45.0
_SEARCH_PER_SECOND = 15  # seconds, for each that the knobs could save
_WORTH_A_SEARCH = 0.05  # a share of the script
_LEAST_GAIN = 1.04  # of the whole script; two timings of one script differ by more
_AT_FULL_LENGTH = TimingPlan(aim=1e9, limit=1e9, keeps_scores=True)


def review_task(
    workload: WorkloadInfo, budget: object, known: Known, confirm: object = False
) -> Task[Review]:
    seconds = read_argument("budget", duration, budget)
    confirms = read_argument("confirm", flag, confirm)
    if confirms and not Workload.open(workload.folder).script:
        raise BadValueError(
            "confirm runs a script or a notebook at full length, and live objects have none. Use"
            " wb.Workbench.from_script(path), or `check` for this one fit."
        )
    work = functools.partial(review, budget=seconds, known=known, confirms=confirms)
    return Task(read_options(workload, needs_step=False), work)


def review(
    options: RunOptions, on_progress: OnProgress, budget: float, known: Known, confirms: bool
) -> Review:
    def report_by_the_clock(progress: Progress) -> None:
        on_progress(Progress(progress.activity, min(1.0, context.seconds / plan.end)))

    context = RunContext(options, report_by_the_clock)
    context.notes.clear()  # those on the snapshot; `tune` repeats the ones that matter
    plan = _Plan(context, report_by_the_clock, budget)
    with context.running(), plan:
        plan.time_script()
        plan.check_learning()
        if not plan.found.faults:
            plan.mend_lines()
            plan.tune(known)
            if confirms:
                plan.confirm()
    return review_of(context, plan.found, budget)


class _Plan(contextlib.ExitStack):
    def __init__(self, context: RunContext, on_progress: OnProgress, budget: float) -> None:
        super().__init__()
        self.found = Found()
        self.end = budget  # in the context's seconds; the script's own preparation moves it
        self._context = context
        self._on_progress = on_progress
        self._budget = budget
        self._first = Workload.open(context.workload.folder)
        self._latest = context  # its snapshot is of the script with the lines mended so far

    @property
    def _left(self) -> float:
        return self.end - self._context.seconds

    def _allow_for_preparation(self) -> None:
        """Each run of the script prepares its data anew, and the budget does not count that."""
        self.end += self._latest.workload.seconds_to_training

    def time_script(self) -> None:
        if not self._first.script:
            return
        self._allow_for_preparation()
        aim = min(BRIEFLY.aim, _FOR_TIMING * self._budget)
        timer = ScriptTimer(self._context, replace(BRIEFLY, aim=aim))
        try:
            timed = timer.run()
        finally:
            self.found.as_written = self.found.with_texts = timer.latest
        self.found.costs = [each.finding for each in hypotheses_on(timed)]
        ending = timed.record.ending
        # If it fails in its training, the next step finds the cause.
        if ending and (ending.kind != "failed" or not self._first.capabilities.offers("replay")):
            report_ending(self._context, timed)

    def check_learning(self) -> None:
        self._allow_for_preparation()
        options = self._context.options
        found = check_learning(options, self._on_progress, _FOR_LEARNING * self._budget)
        self.found.learning = found
        self._pass_on(found)
        timed = self.found.as_written
        has_failed = timed and timed.record.ending and timed.record.ending.kind == "failed"
        if timed and has_failed and not self.found.faults:
            report_ending(self._context, timed)

    def mend_lines(self) -> None:
        """Edit the slow lines of Python, the slowest first, each on top of the edits before it."""
        found = self.found
        for cost in found.costs:
            if not (found.as_written and found.with_texts) or self._left < _LEAST_TUNING:
                return
            mending = mended_line(self._latest, found.as_written, cost, found.with_texts)
            if not mending:
                continue
            self._allow_for_preparation()
            patch, after = mending
            self._take_stops_from(after.time)
            saves = found.with_texts.time.total - after.time.total
            found.mended.append(MendedLine(cost, saves, patch.remarks[0]))
            found.texts |= patch.sources
            found.with_texts = after
            self._turn_to_mended()

    def _take_stops_from(self, script: ScriptTime) -> None:
        """A faster version may have got as far as an early stop, which the first run did not."""
        found = self.found
        if script.epochs and found.as_written and found.with_texts:
            found.as_written = found.as_written.stopping_after(script.epochs)
            found.with_texts = found.with_texts.stopping_after(script.epochs)
            found.costs = [each.finding for each in hypotheses_on(found.as_written)]

    def _turn_to_mended(self) -> None:
        self._context.report_progress("taking the mended script")
        workload = snapshot_with(self._context, self._first, texts=dict(self.found.texts))
        self.callback(remove_folder, workload.folder)
        self.callback(workers.warm.release, lambda key: key[0].is_relative_to(workload.folder))
        self._latest = RunContext(self._context.changed(workload=workload), self._on_progress)
        self.callback(self._latest.end_workers)

    def tune(self, known: Known) -> None:
        timed = self.found.with_texts
        worth = _seconds_of_search(timed) if timed else math.inf
        if not worth:
            self.found.needs_no_knobs = True
            return
        if self.found.mended:  # earlier results are of the script as written
            known = Known()
        self._search(known, worth)
        # One stall of the machine can hide a gain, and a short search leaves time for another.
        if self.found.unproven and self._left_for_tuning >= _SHORT_SEARCH:
            self._search(known, worth)
        tuning = self.found.tuning
        assert tuning
        if tuning.status != "timeout":  # the mended lines still hold, and the answer says the rest
            self._pass_on(tuning)

    @property
    def _left_for_tuning(self) -> float:
        return self._left - _AFTER_TUNING * self._budget

    def _search(self, known: Known, worth: float) -> None:
        self._allow_for_preparation()
        seconds = max(_LEAST_TUNING, min(worth, self._left_for_tuning))
        timed = self.found.with_texts
        tuning = tune_known_script(self._latest.options, self._on_progress, seconds, known, timed)
        if tuning.code and tuning.script and (tuning.speedup or 1) < _LEAST_GAIN:
            tuning = replace(tuning, code="")  # its steps are faster, and the script is not
        self.found.tuning = tuning
        if tuning.script:
            self._take_stops_from(tuning.script)

    def confirm(self) -> None:
        found = self.found
        patch = patch_of(self._first, found)
        if not patch or patch.needs_a_hand or not patch.sources:
            self._context.notes.append("There is no whole patch to run at full length.")
            return
        runs = []
        for sources in ({}, patch.sources):
            version = "the patched script" if sources else "the original"
            progress = self._context.within(f"running {version} at full length", 1)
            context = RunContext(self._context.options, progress)
            self.callback(context.end_workers)
            runs.append(ScriptTimer(context, _AT_FULL_LENGTH).run(sources))
        before, after = runs
        if failure := after.failure_unlike(before):
            found.withheld = f"At full length the patch is withheld, since {failure}."
            return
        if left_out := before.time.left_out | after.time.left_out:
            what, why = next(iter(left_out.items()))
            self._context.warnings.append(f"The full runs leave out {what}, since {why}.")
        found.full_runs = list(map(_full_run, runs))
        found.costs = [each.finding for each in hypotheses_on(before)]
        if after.time.total >= before.time.total:
            found.withheld = "At full length the patched script was no faster, so it is withheld."

    def _pass_on(self, nested: Answer) -> None:
        """End the review if a nested question was stopped or has failed."""
        self._context.warnings += nested.warnings
        self._context.stop_if_cancelled()
        raise_if_internal(nested)
        if nested.status != "ok":
            raise RunFailed(Failure(nested.status, nested.message, details=nested.details))


def _seconds_of_search(timed: TimedScript) -> float:
    """Return how long a search among the knobs is worth going on, by what it could save."""
    if timed.time.left_out:
        return math.inf
    in_keras = [each for at, each in timed.amounts.items() if at.kind not in {"python", "imports"}]
    seconds = sum(each.seconds - each.tracing for each in in_keras)
    if timed.time.share(seconds) < _WORTH_A_SEARCH:
        return 0
    return max(_SHORT_SEARCH, _SEARCH_PER_SECOND * seconds)


def _full_run(timed: TimedScript) -> FullRun:
    scores = timed.record.scores.items()
    return FullRun(
        seconds=timed.time.total,
        scores={name: value if math.isfinite(value) else None for name, value in scores},
        printed=timed.record.printed,
    )
