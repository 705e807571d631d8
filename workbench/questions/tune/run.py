"""Which setting is fastest? Search, strip the winner of what adds nothing, and measure it again in fresh workers."""

import contextlib
import functools
import math
import time
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from workbench.config import Config
from workbench.config.knobs import KNOBS
from workbench.config.values import duration, read_argument
from workbench.measure.arguments import Size, checked, read_options, with_callbacks
from workbench.measure.candidate import Candidate
from workbench.measure.client import RunFailed
from workbench.measure.context import RunContext, require
from workbench.measure.internal_errors import raise_if_internal
from workbench.measure.options import OnProgress, Progress, RunOptions, Task, WorkloadInfo
from workbench.measure.split import measure_split
from workbench.measure.statistics import Measurement
from workbench.protocol.calls import Burst
from workbench.protocol.job_costs import TimeJob
from workbench.protocol.messages import Failure
from workbench.questions.check.record import SQUARE_ROOT, Check
from workbench.questions.check.run import check
from workbench.questions.tune.patches import Patches
from workbench.questions.tune.record import Tuning
from workbench.questions.tune.search import GAIN, Deadline, Search, in_effect, is_gain
from workbench.questions.tune.space import Knobs, Known, Space, read_knobs
from workbench.questions.tune.worth import Worth
from workbench.results.step_times import Split
from workbench.results.trial import break_even_step, overall_verdict
from workbench.runner import quiet
from workbench.runner.process import Cancelled

TUNE_BUDGET = 120.0
_GROUP = 4
_BOLDER = ("batch_size", "precision")
_SPLIT_STARTS = 8  # with time to start fewer workers than this, those that split a step are spared
_STRIPPING_MARGIN = 1.5
_QUICK_STEP = 0.003  # seconds
_LEAST_FINAL_TURNS, _FINAL_TURNS, _MOST_FINAL_TURNS = 4, 10, 32
_VALIDATING_SECONDS = 1.0
_JOB_EVERY = 8  # turns
_WRITING_SECONDS, _DRY_RUN_SECONDS = 1.5, 3.0
# Seconds beyond the budget: that need no word, and that the fresh turns may take.
_LATE, _LATEST = 2.0, 30.0
# The most that the search leaves for the last check: in seconds, and as a share of the budget.
_LONGEST_CHECK, _CHECK_SHARE = 25.0, 0.4


def tune_task(
    workload: WorkloadInfo,
    budget: object,
    max_memory: Size,
    knobs: object,
    known: Known,
    callbacks: bool = False,
) -> Task[Tuning]:
    seconds, read = read_argument("budget", duration, budget), read_knobs(knobs)
    for name, values in read.items():
        for value in values or ():
            checked(workload, Config(**{name: value}))
    work = functools.partial(tune, budget=seconds, knobs=read, known=known)
    return Task(with_callbacks(read_options(workload, max_memory=max_memory), callbacks), work)


def tune(
    options: RunOptions, on_progress: OnProgress, budget: float, knobs: Knobs, known: Known
) -> Tuning:
    # The budget starts once no other measurement runs.
    with quiet.sole_measurement(
        options.limits.cancel, lambda: on_progress(Progress(quiet.WAITING, 0))
    ):
        return _within_budget(options, on_progress, budget, knobs, known)


def _within_budget(
    options: RunOptions, on_progress: OnProgress, budget: float, knobs: Knobs, known: Known
) -> Tuning:
    cancel = options.limits.cancel
    deadline = Deadline(cancel, budget - min(0.5, budget / 5))

    def by_the_clock(progress: Progress) -> None:
        on_progress(Progress(progress.activity, min(1.0, context.seconds / budget)))

    context = RunContext(options.with_limits(cancel=deadline), by_the_clock)
    tuner = _Tuner(context, deadline, knobs, known, min(_LONGEST_CHECK, _CHECK_SHARE * budget))
    with context.running():
        tuner.run()
    fields = tuner.fields()
    if context.status == "cancelled" and not cancel.is_set():
        context.failure = None
    if context.status == "ok" and not fields["trials"] and not tuner.nothing_to_try:
        needed = max(20, 10 * math.ceil(tuner.search.candidate_seconds), math.ceil(2 * budget))
        message = (
            f"The budget of {budget:g} s ended before a setting was measured. Give it {needed} s or"
            " more."
        )
        context.failure = Failure("timeout", message)
    if (best := fields["best"]) and best.config != Config():
        if not tuner.confirmed:
            context.warnings.append(
                "It ended before the winner was measured afresh, so the gain may be overstated."
            )
        # It was interrupted.
        if len(best.config.to_dict()) > 1 and (untested := tuner.worth.unproven()):
            context.notes.append(f"It did not get to try the winner without {', '.join(untested)}.")
        fields |= tuner.code_fields()
    return Tuning(**context.answer(), **fields, budget=budget, max_memory=options.limits.max_memory)


def _guessed_split(candidate: Candidate) -> Split:
    """Guess from the step's length alone: a quick one is mostly its launch, and a slow one may wait for its input."""
    step = (candidate.readback.effective.batch_size or 1) / candidate.rough_rate
    waiting = step / 10 if step < _QUICK_STEP else step / 2
    return Split(
        step=step,
        input=waiting,
        overhead=None,
        recompiling=None,
        compute=step - waiting,
        input_alone=None,
    )


class _Tuner:
    def __init__(
        self, context: RunContext, deadline: Deadline, knobs: Knobs, known: Known, for_check: float
    ) -> None:
        self.context, self.deadline, self.knobs, self.known, self.split = (
            context,
            deadline,
            knobs,
            known,
            known.split,
        )
        workload = context.workload
        # A script's loop of unknown length is taken for a long one.
        self.epochs = workload.job_epochs if workload.capabilities.has_fit else workload.epochs
        context.scheduler.job = TimeJob(self.epochs, context.options.callbacks)
        self.untried: list[Config] = []  # what the budget left no time for
        self.search = Search(context, deadline)
        self.worth = Worth(self.search)
        self.checks: list[Check] = []
        self.final: list[Candidate] = []  # the baseline and the winner, in fresh workers
        self.nothing_to_try = False
        self.patches = Patches(context, deadline.cancel)
        self._most_for_check = for_check
        self._space = self._new_space(None)

    @property
    def confirmed(self) -> bool:
        return bool(self.final) and (
            len(self.final[1].turns) >= _LEAST_FINAL_TURNS or bool(self.final[1].failure)
        )

    def run(self) -> None:
        with self._holding_back(0):  # a winner gets its last check also if the budget has ended
            self._remove_waste()
            self._search()
        self._keep_what_gains()
        while not self._has_a_patch():
            self._search_without_refused()
            self._keep_what_gains()
        self._confirm()

    def _has_a_patch(self) -> bool:
        """Give the winner its last check.

        If it fails, what passes of it becomes the best, and the rest is refused.
        """
        search, began = self.search, time.monotonic()
        if (winner := self._winner()) == Config():
            return True
        self.context.end_workers()
        by_worth = sorted(winner.to_dict(), key=lambda name: -self.worth.value(name))
        trial = self.context.trial(search.best) if search.best.turns else None
        passing, reasons = self.patches.best_part(winner, by_worth, trial)
        if (late := -self.deadline.left) > 0:
            self.deadline.extend(late)
        if late > _LATE:
            seconds = time.monotonic() - began
            self.context.notes.append(
                f"Running the patch took {seconds:.0f} s, more than the budget had left for it."
            )
        self.context.notes += [
            f"The last check dropped {name}: with it, {reason}." for name, reason in reasons.items()
        ]
        for name, reason in reasons.items():
            search.refuse(name, reason)
        if reasons:
            search.best = search.candidate(passing)
            self.worth.of_knob.clear()
        return not reasons

    def _winner(self) -> Config:
        return in_effect(self.search.best)

    def _search_without_refused(self) -> None:
        """A knob that was worth nothing beside a refused one may now be the best there is."""
        search, passing = self.search, self.search.best
        fastest = max(
            search.candidates.values(),
            key=lambda candidate: search.speedup(candidate, search.baseline),
        )
        if search.speedup(fastest, search.baseline) > GAIN:
            search.best = fastest
        others = [
            config for config in search.untried(list(search.candidates)) if config != Config()
        ][:_GROUP]
        self._race(others if passing is search.best else [passing.config, *others])

    def code_fields(self) -> dict[str, Any]:
        if not (patch := self.patches.passed.get(self._winner())):
            self.context.notes.append(
                "No code is given, since there was no time to run it. `code` writes and runs it."
            )
        return {"code": patch or "", "is_confirmed": self.confirmed}

    def _new_space(self, split: Split | None) -> Space:
        best, workload = self.search.best, self.context.workload
        written = best.readback.effective if best.turns else workload.written
        return Space(workload, self.knobs, written, split, self.known, best.timed_job())

    def _race(self, configs: list[Config]) -> None:
        """Try these settings.

        Only a winner needs time after the search, so without one nothing is held back.
        """
        for_winner = self.worth.seconds_needed() + self._final_seconds()
        with self._holding_back(for_winner if self.search.has_winner else 0):
            self.search.try_settings(configs)

    def _remove_waste(self) -> None:
        """What removes work comes first, since it changes what every other knob is worth."""
        search, space = self.search, self._space
        self.context.notes += [
            f"{name}={v!r} was not tried again: {why}." for (name, v), why in space.skipped.items()
        ]
        configs = space.against_waste(self.known.fixes)
        self._race(configs[:1])
        if not search.has_winner:
            self._race(search.untried(configs[1:])[:_GROUP])
        self.untried = self._neighbours()

    def _search(self) -> None:
        search = self.search
        if search.has_winner and self._room() < 3:
            return
        with self._holding_back(self._final_seconds() if search.has_winner else 0):
            self._survey()
        space = self._space
        learning = any(
            KNOBS[name].alters_learning(v) for name, values in space.values.items() for v in values
        )
        if learning or self.nothing_to_try:
            self._note_unavailable()
        for_checks = 0.6 * (self.deadline.left - self._final_seconds()) if learning else 0.0

        room = self._room()  # half of it is for trying the winner without each of its knobs
        first = search.untried(
            space.first_settings(search.best.config, most_knobs=max(1, room // 2))
        )
        self._race(first[: max(2, room // 3) if room > 1 else 1])
        while configs := self._neighbours()[: self._room_to_search(for_checks)]:
            self._race(configs)
        self.untried = self._neighbours()
        if learning:
            with self._holding_back(self._final_seconds()):
                self._change_learning(space)
        while not search.has_winner and search.room and (configs := self._neighbours()[:1]):
            self._race(configs)  # in the time that a winner would have needed
        self.untried = self._neighbours()

    def _survey(self) -> None:
        """Measure the best setting so far, and find the part of its step that takes the time."""
        search, scheduler = self.search, self.context.scheduler
        if not search.has_winner:
            began = time.monotonic()
            scheduler.start([search.baseline])
            for _ in range(2):
                scheduler.round(search.baseline, [])
            require(search.baseline)
            search.candidate_seconds = max(search.candidate_seconds, time.monotonic() - began)
        self._refuse_if_over_limit()
        if search.has_winner or not self.split:
            self.split = (
                measure_split(self.context, search.best, 2, fusing=False)
                if self._may_split()
                else None
            )
        search.time_jobs([])
        self._leave_out_threads_if_busy()
        self._space = self._new_space(self.split or _guessed_split(search.best))
        self.nothing_to_try = not (
            self._space.neighbours(Config()) or self._space.neighbours(Config(), learning=True)
        )

    def _may_split(self) -> bool:
        return self.search.room >= _SPLIT_STARTS

    def _leave_out_threads_if_busy(self) -> None:
        """Fewer threads win while other programs take cores, and lose afterwards."""
        is_asked_for = not read_knobs(None).keys() <= self.knobs.keys() or self.knobs["threads"]
        if (
            self.context.scheduler.is_machine_busy
            and not is_asked_for
            and "threads" not in self.search.refused
        ):
            self.search.refused.add("threads")
            self.context.notes.append(
                "threads is left out: while other programs run, fewer threads only seem faster."
            )

    def _note_unavailable(self) -> None:
        usual = read_knobs(None).keys()
        asked = self.knobs.keys() - usual if usual <= self.knobs.keys() else self.knobs.keys()
        unavailable = self.context.workload.unavailable.items()
        self.context.notes += [
            f"{name} cannot apply: {why}." for name, why in unavailable if name in asked
        ]

    def _neighbours(self) -> list[Config]:
        return self.search.untried(self._space.neighbours(self.search.best.config))

    def _keep_what_gains(self) -> None:
        """Strip the winner.

        That may take the last check's time; what is not shown by the budget's end goes.
        """
        search, worth = self.search, self.worth
        self._leave_out_threads_if_busy()
        worth.remove(search.refused)
        until = min(
            self._final_seconds(), self.deadline.left - _STRIPPING_MARGIN * worth.seconds_needed()
        )
        with self._holding_back(max(until, 0)):
            worth.strip()
        if dropped := worth.settle(self._space.by_promise()):
            self.context.notes.append(
                f"There was no time to show a gain of {', '.join(dropped)}, so that is left out."
            )

    @contextlib.contextmanager
    def _holding_back(self, seconds: float) -> Iterator[None]:
        """Run a phase that is cut off `seconds` before the deadline, to leave time for the phases after it."""
        before, self.deadline.held_back = self.deadline.held_back, seconds
        try:
            yield
        except Cancelled:
            if self.deadline.cancel.is_set():
                raise
            for candidate in self.search.candidates.values():
                candidate.drop_if_ended()
        finally:
            self.deadline.held_back = before

    def _room(self) -> int:
        """How many more settings there is time for, before the last check and the fresh turns."""
        return max(
            0, int((self.deadline.left - self._final_seconds()) / self.search.candidate_seconds)
        )

    def _final_seconds(self) -> float:
        """The time needed for the last check, and to measure the winner afresh."""
        checking = sum(
            self._dry_run_seconds(candidate)
            for candidate in (self.search.baseline, self.search.best)
        )
        return min(self._most_for_check, _WRITING_SECONDS + checking) + self._confirming_seconds()

    def _dry_run_seconds(self, candidate: Candidate) -> float:
        job = candidate.timed_job()
        training = sum(job.parts(self.epochs).values()) if job else math.inf
        startup = candidate.readback.startup or 0
        return (
            1
            + self.context.workload.seconds_to_training
            + min(training, 2 * startup + _DRY_RUN_SECONDS)
        )

    def _confirming_seconds(self) -> float:
        """The time needed to start the baseline and the winner in fresh workers, and to take their turns."""
        candidates = (self.search.baseline, self.search.best)
        turns = sum(
            1.3 * fmean(turn.seconds for turn in each.turns) for each in candidates if each.turns
        )
        planning = sum(2.5 for candidate in candidates if candidate.readback.effective.cache)
        costs = [
            candidate.costs
            for candidate in candidates
            if candidate.costs and candidate.costs.validation
        ]
        validating = sum(
            each.first_validation - each.validation + _VALIDATING_SECONDS for each in costs
        )
        starting = sum(self.context.starting_seconds([candidate], 1.2) for candidate in candidates)
        return starting + planning + validating + _FINAL_TURNS * turns

    def _room_to_search(self, for_checks: float) -> int:
        """How many settings to try next, leaving time to test the winner's knobs and `for_checks` seconds."""
        stripping = len(self.search.best.config.to_dict()) + 1
        later = stripping + math.ceil(for_checks / self.search.candidate_seconds)
        return max(0, min(_GROUP, self._room() - later))

    def _refuse_if_over_limit(self) -> None:
        limit, peak = (
            self.context.options.limits.max_memory,
            self.context.trial(self.search.baseline).peak or 0,
        )
        if limit and peak > limit:
            problem = (
                f"The code as written peaks at {peak / 1e6:,.0f} MB, above max_memory"
                f" ({limit / 1e6:,.0f} MB)."
            )
            remedy = "Raise the limit, or run capacity to find a setting that fits."
            raise RunFailed(Failure("out_of_memory", f"{problem} {remedy}"))

    def _change_learning(self, space: Space) -> None:
        """Take the fastest change to what is learnt that passes its check, and go on from there."""
        search = self.search
        while True:
            taken = search.best.config.to_dict().items()
            further = [
                c
                for c in space.neighbours(search.best.config, learning=True)
                if taken <= c.to_dict().items()
            ]
            faster = search.try_settings(search.untried(further)[: 2 * _GROUP], promote=False)
            if not any(
                is_gain(search.ratio(each, search.best)) and self._passes(each) for each in faster
            ):
                return

    def _passes(self, candidate: Candidate) -> bool:
        config: Config | None = candidate.config
        while config:
            least = 6 * self.search.candidate_seconds
            if self.deadline.left < least:
                self.context.notes.append(
                    "A faster setting that changes learning is left out: no time to check it."
                )
                return False
            budget = max(self.deadline.left / 4, least)
            result = check(
                self.context.changed(config=config),
                self.context.within("checking", 1),
                3,
                budget,
                None,
            )
            self.context.stop_if_cancelled()
            raise_if_internal(result)
            self.checks.append(result)
            if result.verdict == "learns":
                self.search.best = self.search.candidate(config)
                return True
            config = result.scalings.get(SQUARE_ROOT) if "learning_rate" in self.knobs else None
        return False

    def _confirm(self) -> None:
        """Measure the winner again in fresh workers, since the best of many noisy results overstates its gain.

        The number of turns depends on the clock alone, and never on the results.
        """
        search, scheduler = self.search, self.context.scheduler
        winner = self._winner()
        self.context.end_workers()
        if winner == Config():
            return
        baseline = self.context.candidate(Config(), search.unlimited)
        self.final = [baseline, self.context.candidate(winner, burst=Burst(planning="thorough"))]
        self.deadline.held_back = -_LATEST  # without its first turns the winner cannot be applied
        scheduler.start(self.final, fresh=True, alone=True)
        for turn in range(_MOST_FINAL_TURNS):
            if turn % _JOB_EVERY == 0:
                scheduler.time_jobs(self.final, again=True)
            started = time.monotonic()
            self.context.report_progress("measuring the winner afresh")
            scheduler.round(baseline, self.final[1:])
            if turn + 1 >= _LEAST_FINAL_TURNS:
                self.deadline.held_back = 0
            if self.deadline.left < 1.5 * (time.monotonic() - started):
                return

    def fields(self) -> dict[str, Any]:
        search, trial = self.search, self.context.trial
        first, winner = self.final if self.confirmed else (search.baseline, search.best)
        baseline = trial(first, is_baseline=True) if first.turns else None
        candidates = search.candidates | {winner.config: winner}
        trials = {config: trial(candidate) for config, candidate in candidates.items()}
        trials = {
            config: t
            for config, t in trials.items()
            if t.status != "cancelled" and config != Config()
        }
        best = trials.get(winner.config)
        if best is None or overall_verdict(best) != "faster" or baseline is None:
            fits = baseline and baseline.status == "ok" and self.context.status != "out_of_memory"
            best = baseline if fits else None
        kept = {
            name: ratio
            for name, ratio in self.worth.of_knob.items()
            if best and name in best.config.to_dict()
        }
        if best and best.speedup and len(knobs := best.config.to_dict()) == 1:
            kept = dict.fromkeys(
                knobs,
                Measurement(best.job_speedup or best.speedup, best.job_interval or best.interval),
            )
        taken = search.best.config.to_dict()
        return {
            "baseline": baseline,
            "best": best,
            "trials": list(trials.values()),
            "contributions": {name: ratio.value for name, ratio in kept.items()},
            "contribution_intervals": {
                name: ratio.interval for name, ratio in kept.items() if ratio.interval
            },
            "break_even_step": (
                break_even_step(best, baseline)
                if best and baseline and best is not baseline
                else None
            ),
            "split": self.split,
            "checks": self.checks,
            "untried": list(
                dict.fromkeys(
                    name
                    for config in self.untried
                    for name in config.to_dict()
                    if name not in taken
                )
            ),
            "left_to_try": [
                name
                for name in _BOLDER
                if name not in {*self.knobs, *self.context.workload.unavailable}
            ],
        }
