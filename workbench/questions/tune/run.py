"""Which setting is fastest? Search, strip the winner of what adds nothing, and measure it again in fresh workers."""

import contextlib
import functools
import math
import time
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from workbench.config import Config, changed
from workbench.config.knobs import KNOBS
from workbench.config.values import duration, read_argument
from workbench.measure.arguments import Size, checked, read_options, with_callbacks
from workbench.measure.candidate import Candidate
from workbench.measure.client import RunFailed
from workbench.measure.context import RunContext
from workbench.measure.options import OnProgress, Progress, RunOptions, Task, WorkloadInfo
from workbench.measure.split import measure_split
from workbench.measure.statistics import Estimate
from workbench.protocol.calls import Burst
from workbench.protocol.job_costs import TimeJob
from workbench.protocol.messages import Failure
from workbench.questions.check.record import SQUARE_ROOT, Check
from workbench.questions.check.run import check
from workbench.questions.tune.patches import Patches
from workbench.questions.tune.record import Tuning
from workbench.questions.tune.search import GAIN, Deadline, Search
from workbench.questions.tune.space import Knobs, Known, Space, read_knobs
from workbench.results.step_times import Split
from workbench.results.trial import break_even_step, overall_verdict
from workbench.runner import quiet
from workbench.runner.process import Cancelled

TUNE_BUDGET = 120.0
_GROUP = 4
_BOLDER = ("batch_size", "precision")
_WORTH = 1.01  # a knob that is worth less adds nothing
_LEAST_FINAL_TURNS, _FINAL_TURNS, _MOST_FINAL_TURNS = 4, 10, 32
_VALIDATING_SECONDS = 1.0
_JOB_EVERY = 8  # turns
_WRITING_SECONDS, _DRY_RUN_SECONDS = 1.5, 3.0
_LATE, _LATEST = 2.0, 30.0  # seconds beyond the budget: that need no word, and that the fresh turns may take
# The most that the search leaves for the last check: in seconds, and as a share of the budget.
_LONGEST_CHECK, _CHECK_SHARE = 25.0, 0.4


def tune_task(
    workload: WorkloadInfo, budget: object, max_memory: Size, knobs: object, known: Known, callbacks: bool = False
) -> Task[Tuning]:
    seconds, read = read_argument("budget", duration, budget), read_knobs(knobs)
    for name, values in read.items():
        for value in values or ():
            checked(workload, Config(**{name: value}))
    work = functools.partial(tune, budget=seconds, knobs=read, known=known)
    return Task(with_callbacks(read_options(workload, max_memory=max_memory), callbacks), work)


def tune(options: RunOptions, on_progress: OnProgress, budget: float, knobs: Knobs, known: Known) -> Tuning:
    # The budget starts once no other measurement runs.
    with quiet.sole_measurement(options.limits.cancel, lambda: on_progress(Progress(quiet.WAITING, 0))):
        return _within_budget(options, on_progress, budget, knobs, known)


def _within_budget(options: RunOptions, on_progress: OnProgress, budget: float, knobs: Knobs, known: Known) -> Tuning:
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
        message = f"The budget of {budget:g} s ended before a setting was measured. Give it {needed} s or more."
        context.failure = Failure("timeout", message)
    if (best := fields["best"]) and best.config != Config():
        if not tuner.confirmed:
            context.warnings.append("It ended before the winner was measured afresh, so the gain may be overstated.")
        if untested := [name for name in best.config.to_dict() if name not in fields["contributions"]]:
            context.notes.append(f"There was no time to try the winner without {', '.join(untested)}.")
        fields |= tuner.code_fields()
    return Tuning(**context.answer(), **fields, budget=budget, max_memory=options.limits.max_memory)


class _Tuner:
    def __init__(self, context: RunContext, deadline: Deadline, knobs: Knobs, known: Known, for_check: float) -> None:
        self.context, self.deadline, self.knobs, self.known, self.split = context, deadline, knobs, known, known.split
        context.scheduler.job = TimeJob(context.workload.epochs, context.options.callbacks)
        self.untried: list[Config] = []  # what the budget left no time for
        self.search = Search(context, deadline)
        self.contributions: dict[str, Estimate] = {}
        self.checks: list[Check] = []
        self.final: list[Candidate] = []  # the baseline and the winner, in fresh workers
        self.nothing_to_try = False
        self.patches = Patches(context, deadline.cancel)
        self._most_for_check = for_check

    @property
    def confirmed(self) -> bool:
        return bool(self.final) and (len(self.final[1].turns) >= _LEAST_FINAL_TURNS or bool(self.final[1].failure))

    def run(self) -> None:
        with self._holding_back(0):  # a winner gets its last check also if the budget has ended
            self._find_winner()
        while not self._has_a_patch():
            with self._holding_back(self._final_seconds()):
                self._search_without_refused()
        self._confirm()

    def _find_winner(self) -> None:
        search = self.search
        with self._holding_back(self.deadline.left / 5):
            self._remove_waste()
        space = self._space(None)
        self.untried = search.untried(space.neighbours(search.best.config))
        if search.best is search.baseline:
            self._search(self.deadline.left * 2 / 3)
        elif self.deadline.left > self._final_seconds() + 3 * search.candidate_seconds:
            with self._holding_back(self._final_seconds()):
                self._search(math.inf)
        with self._holding_back(self._final_seconds()):
            self._strip()

    def _has_a_patch(self) -> bool:
        """Give the winner its last check. If it fails, what passes of it becomes the best, and the rest is refused."""
        search, began = self.search, time.monotonic()
        if (winner := self._winner()) == Config():
            return True
        self.context.end_workers()
        by_worth = sorted(winner.to_dict(), key=lambda name: -self.contributions.get(name, Estimate(1, None)).value)
        passing, reasons = self.patches.best_part(winner, by_worth, self.context.trial(search.best))
        if (late := -self.deadline.left) > 0:
            self.deadline.extend(late)
        if late > _LATE:
            seconds = time.monotonic() - began
            self.context.notes.append(f"Running the patch took {seconds:.0f} s, more than the budget had left for it.")
        self.context.notes += [f"The last check dropped {name}: with it, {reason}." for name, reason in reasons.items()]
        for name, reason in reasons.items():
            search.refuse(name, reason)
        if reasons:
            search.best = search.candidate(passing)
            self.contributions.clear()
        return not reasons

    def _winner(self) -> Config:
        return changed(self.search.best.config, **dict.fromkeys(self.search.best.ignored))

    def _search_without_refused(self) -> None:
        """A knob that was worth nothing beside a refused one may now be the best there is."""
        search, passing = self.search, self.search.best
        fastest = max(search.candidates.values(), key=lambda candidate: search.speedup(candidate, search.baseline))
        if search.speedup(fastest, search.baseline) > GAIN:
            search.best = fastest
        others = [config for config in search.untried(list(search.candidates)) if config != Config()][:_GROUP]
        search.try_settings(others if passing is search.best else [passing.config, *others])
        self._strip()

    def code_fields(self) -> dict[str, Any]:
        if not (patch := self.patches.passed.get(self._winner())):
            self.context.notes.append("No code is given, since there was no time to run it. `code` writes and runs it.")
        return {"code": patch or "", "is_confirmed": self.confirmed}

    def _space(self, split: Split | None) -> Space:
        best, workload = self.search.best, self.context.workload
        written = best.readback.effective if best.turns else workload.written
        return Space(workload, self.knobs, written, split, self.known, best.timed_job())

    def _remove_waste(self) -> None:
        """What removes work comes first, since it changes what every other knob is worth."""
        search, space = self.search, self._space(None)
        self.context.notes += [f"{name}={v!r} was not tried again: {why}." for (name, v), why in space.skipped.items()]
        configs = space.against_waste(self.known.fixes)
        if not search.try_settings(configs[:1]):
            search.try_settings(search.untried(configs[1:])[:_GROUP])

    def _search(self, most_held_back: float) -> None:
        search, workload, began = self.search, self.context.workload, self.context.seconds
        if self.split and search.best is search.baseline:
            self.context.scheduler.start([search.baseline])
            for _ in range(2):
                self.context.scheduler.round(search.baseline, [])
        if not self.split or search.baseline.failure or search.best is not search.baseline:
            self.split = measure_split(self.context, search.best, rounds=2, fusing=False)
        search.candidate_seconds = max(1.0, (self.context.seconds - began) / 2)
        self._refuse_if_over_limit()
        search.time_jobs([])
        space = self._space(self.split)
        self.nothing_to_try = not (space.neighbours(Config()) or space.neighbours(Config(), learning=True))
        learning = any(KNOBS[name].alters_learning(v) for name, values in space.values.items() for v in values)
        if learning or self.nothing_to_try:
            unusable, usual = workload.unavailable.items(), read_knobs(None).keys()
            asked = self.knobs.keys() - usual if usual <= self.knobs.keys() else self.knobs.keys()
            self.context.notes += [f"{name} cannot apply: {why}." for name, why in unusable if name in asked]

        with self._holding_back(min(self._final_seconds(), most_held_back)):
            for_checks = 0.6 * self.deadline.left if learning else 0.0
            first = search.untried(space.first_settings(search.best.config))
            stripping = len(first[0].to_dict()) if first else 0
            search.try_settings(first[: max(2, search.room - stripping)])
            while configs := search.untried(space.neighbours(search.best.config))[: self._room_to_search(for_checks)]:
                search.try_settings(configs)
            self.untried = search.untried(space.neighbours(search.best.config))
            if learning:
                self._change_learning(space)

    @contextlib.contextmanager
    def _holding_back(self, seconds: float) -> Iterator[None]:
        """Run a phase that is cut off `seconds` before the deadline, to leave time for the phases after it."""
        self.deadline.held_back = seconds
        try:
            yield
        except Cancelled:
            if self.deadline.cancel.is_set():
                raise
            for candidate in self.search.candidates.values():
                candidate.drop_if_ended()
        finally:
            self.deadline.held_back = 0

    def _final_seconds(self) -> float:
        """The time needed for the last check, and to measure the winner afresh."""
        checking = sum(self._dry_run_seconds(candidate) for candidate in (self.search.baseline, self.search.best))
        return min(self._most_for_check, _WRITING_SECONDS + checking) + self._confirming_seconds()

    def _dry_run_seconds(self, candidate: Candidate) -> float:
        job = candidate.timed_job()
        training = sum(job.parts(self.context.workload.epochs).values()) if job else math.inf
        startup = candidate.readback.startup or 0
        return 1 + self.context.workload.seconds_to_training + min(training, 2 * startup + _DRY_RUN_SECONDS)

    def _confirming_seconds(self) -> float:
        """The time needed to start the baseline and the winner in fresh workers, and to take their turns."""
        candidates = (self.search.baseline, self.search.best)
        turns = sum(1.3 * fmean(turn.seconds for turn in each.turns) for each in candidates if each.turns)
        planning = sum(2.5 for candidate in candidates if candidate.readback.effective.cache)
        costs = [candidate.costs for candidate in candidates if candidate.costs and candidate.costs.validation]
        validating = sum(each.first_validation - each.validation + _VALIDATING_SECONDS for each in costs)
        starting = sum(self.context.starting_seconds([candidate], 1.2) for candidate in candidates)
        return starting + planning + validating + _FINAL_TURNS * turns

    def _room_to_search(self, for_checks: float) -> int:
        """How many settings to try next, leaving time to test the winner's knobs and `for_checks` seconds."""
        stripping = len(self.search.best.config.to_dict()) + 1
        later = stripping + math.ceil(for_checks / self.search.candidate_seconds)
        return max(0, min(_GROUP, self.search.room - later))

    def _refuse_if_over_limit(self) -> None:
        limit, peak = self.context.options.limits.max_memory, self.context.trial(self.search.baseline).peak or 0
        if limit and peak > limit:
            problem = f"The code as written peaks at {peak / 1e6:,.0f} MB, above max_memory ({limit / 1e6:,.0f} MB)."
            remedy = "Raise the limit, or run capacity to find a setting that fits."
            raise RunFailed(Failure("out_of_memory", f"{problem} {remedy}"))

    def _change_learning(self, space: Space) -> None:
        """Take the fastest change to what is learnt that passes its check, and go on from there."""
        search = self.search
        while True:
            taken = search.best.config.to_dict().items()
            further = [c for c in space.neighbours(search.best.config, learning=True) if taken <= c.to_dict().items()]
            if not any(map(self._passes, search.try_settings(search.untried(further)[: 2 * _GROUP], promote=False))):
                return

    def _passes(self, candidate: Candidate) -> bool:
        config: Config | None = candidate.config
        while config:
            least = 6 * self.search.candidate_seconds
            if self.deadline.left < least:
                self.context.notes.append("A faster setting that changes learning is left out: no time to check it.")
                return False
            budget = max(self.deadline.left / 4, least)
            result = check(self.context.changed(config=config), self.context.within("checking", 1), 3, budget, None)
            self.context.stop_if_cancelled()
            self.checks.append(result)
            if result.verdict == "learns":
                self.search.best = self.search.candidate(config)
                return True
            config = result.scalings.get(SQUARE_ROOT) if "learning_rate" in self.knobs else None
        return False

    def _strip(self) -> None:
        """Try the winner without each of its knobs, and remove those that add nothing."""
        search = self.search
        while (best := search.best) is not search.baseline:
            # What a knob is worth hardly changes when others that are worth nothing go.
            sure = {name for name, ratio in self.contributions.items() if ratio.value >= _WORTH}
            names = [name for name in best.config.to_dict() if name not in sure | best.ignored.keys()]
            without = {name: search.candidate(changed(best.config, **{name: None})) for name in names}
            unknown = [other for other in without.values() if not other.failure and not search.ratio(best, other)]
            try:
                search.measure(unknown[: max(1, search.room - 1)], "trying each knob's worth", 1 / _WORTH)
            finally:
                ratios = {name: ratio for name, other in without.items() if (ratio := search.ratio(best, other))}
                self.contributions |= ratios
                # Knobs that change learning stay, since they passed their check together.
                useless = [
                    n
                    for n, ratio in ratios.items()
                    if ratio.value < _WORTH and not KNOBS[n].alters_learning(getattr(best.config, n))
                ]
                useless.sort(key=lambda name: ratios[name].value)
                search.best = without[useless[0]] if useless else best
            if not useless:
                return
            if len(useless) > 1:  # remove them all at once, unless each was useless only because of another
                stripped = search.candidate(changed(best.config, **dict.fromkeys(useless)))
                search.measure([stripped], "trying each knob's worth", 1 / _WORTH)
                search.best = stripped if search.speedup(stripped, search.best) > 1 / _WORTH**2 else search.best
            search.stop_others()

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
        trials = {config: t for config, t in trials.items() if t.status != "cancelled" and config != Config()}
        best = trials.get(winner.config)
        if best is None or overall_verdict(best) != "faster" or baseline is None:
            fits = baseline and baseline.status == "ok" and self.context.status != "out_of_memory"
            best = baseline if fits else None
        kept = {name: ratio for name, ratio in self.contributions.items() if best and name in best.config.to_dict()}
        if best and best.speedup and len(knobs := best.config.to_dict()) == 1:
            kept = dict.fromkeys(knobs, Estimate(best.job_speedup or best.speedup, best.job_interval or best.interval))
        taken = search.best.config.to_dict()
        return {
            "baseline": baseline,
            "best": best,
            "trials": list(trials.values()),
            "contributions": {name: ratio.value for name, ratio in kept.items()},
            "contribution_intervals": {name: ratio.interval for name, ratio in kept.items() if ratio.interval},
            "break_even_step": break_even_step(best, baseline) if best and baseline and best is not baseline else None,
            "split": self.split,
            "checks": self.checks,
            "untried": list(
                dict.fromkeys(name for config in self.untried for name in config.to_dict() if name not in taken)
            ),
            "left_to_try": [name for name in _BOLDER if name not in {*self.knobs, *self.context.workload.unavailable}],
        }
