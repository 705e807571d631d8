"""`Search`: the settings that have been measured, and the best of them so far."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

from workbench.config import Config, changed
from workbench.config.knobs import knobs_with
from workbench.config.traits import Trait
from workbench.measure.candidate import TOO_LARGE_ON_ALL_DATA, Candidate
from workbench.measure.context import RunContext, require
from workbench.measure.deadline import Deadline
from workbench.measure.statistics import Measurement
from workbench.measure.whole_job import job_ratio
from workbench.protocol.calls import Burst
from workbench.protocol.job_costs import TimeJob
from workbench.protocol.messages import Failure
from workbench.results.trial import verdict_on
from workbench.runner import memory
from workbench.runner.process import Cancelled

LEAST_TURNS = 3  # before a setting is judged
_MOST_TURNS = 12
# A gain that is surely below this cannot be shown within the turns that a setting gets.
_TOO_SMALL = 1.08
_HOPELESS = 0.85  # a knob's value that brings the speed below this share is not tried again
_FAR_AHEAD = 1.5  # the best setting's speed over the baseline's

# Given the candidates that have just had a turn and that turn's number, those that need another.
StoppingRule = Callable[[list[Candidate], int], list[Candidate]]


class Search:
    def __init__(self, context: RunContext, deadline: Deadline) -> None:
        self.context = context
        self.deadline = deadline
        self.epochs = context.workload.known_epochs
        context.scheduler.job = TimeJob(self.epochs, context.options.callbacks)
        self._burst = Burst(planning="brief", times_first_epoch=bool(self.epochs))
        # The baseline has no memory limit, so that it is measured even if it is above the user's.
        unlimited = dataclasses.replace(context.options.limits, max_memory=None)
        self.baseline = self.best = context.candidate(Config(), unlimited, self._burst)
        self.candidates = {Config(): self.baseline}
        self.refused: set[str] = set()  # knobs that failed the last check, or cannot be judged now
        self.seconds_per_setting = 2.0  # a running estimate of what trying one setting takes

    @property
    def has_winner(self) -> bool:
        return self.best is not self.baseline

    @property
    def best_knobs(self) -> dict[str, Any]:
        """The knobs that have an effect in the best setting, with their values."""
        return self.best.in_effect.to_dict()

    def room(self, reserved: float = 0.0) -> int:
        """Return how many more settings there is time for, if so many seconds are to be left."""
        return max(0, int((self.deadline.left - reserved) / self.seconds_per_setting))

    @contextlib.contextmanager
    def reserving(self, seconds: float) -> Iterator[None]:
        """Run a block that is cut off `seconds` before the deadline. The search then goes on."""
        before = self.deadline.reserved
        self.deadline.reserved = seconds
        try:
            yield
        except Cancelled:
            if self.deadline.cancel.is_set():
                raise
            for candidate in self.candidates.values():
                candidate.drop_if_ended()
        finally:
            self.deadline.reserved = before

    def candidate(self, config: Config) -> Candidate:
        if config not in self.candidates:
            self.candidates[config] = self.context.candidate(config, burst=self._burst)
        return self.candidates[config]

    def ratio(self, new: Candidate, old: Candidate, alpha: float = 0.05) -> Measurement | None:
        """Return how many times as fast `new` is: as a whole job if both were timed, or in steps.

        Return None if either failed, or if they never took turns together.
        """
        if new.failure or old.failure:
            return None
        steps = self.context.scheduler.ratio(new, old, alpha)
        new_job = new.timed_job()
        old_job = old.timed_job()
        if steps and new_job and old_job:
            return job_ratio(new_job, old_job, steps)
        return steps

    def speedup(self, new: Candidate, old: Candidate) -> float:
        """Return the value of `ratio`, or 0 if there is none."""
        ratio = self.ratio(new, old)
        return ratio.value if ratio else 0.0

    def untried(self, configs: list[Config]) -> list[Config]:
        """Return the settings that are new and have no hopeless value, less their useless knobs."""
        candidates = self.candidates.values()
        ignored = {name for candidate in candidates for name in candidate.ignored}
        useless = ignored.intersection(knobs_with(Trait.IGNORED_FOR_GOOD)) | self.refused
        stripped = dict.fromkeys(changed(config, **dict.fromkeys(useless)) for config in configs)
        tried = {*self.candidates, *(candidate.in_effect for candidate in candidates)}
        hopeless = self._hopeless_values()
        return [
            config
            for config in stripped
            if config not in tried and hopeless.isdisjoint(config.to_dict().items())
        ]

    def _hopeless_values(self) -> set[tuple[str, Any]]:
        """Return each knob and value that has failed, has had no effect, or has lost by far."""
        hopeless = set()
        for config, candidate in self.candidates.items():
            added = config.to_dict().items() - self.best.config.to_dict().items()
            has_lost = candidate.failure or 0 < self.speedup(candidate, self.best) < _HOPELESS
            if has_lost and len(added) == 1:  # of several knobs, any might be to blame
                hopeless |= added
            hopeless |= {(name, getattr(config, name)) for name in candidate.ignored}
        return hopeless

    def take_turns(self, candidates: list[Candidate], activity: str, rule: StoppingRule) -> None:
        """Measure the candidates beside the best setting and the baseline, until `rule` stops."""
        if not candidates:
            return
        scheduler = self.context.scheduler
        started = time.monotonic()
        new_workers = sum(candidate.needs_worker for candidate in candidates)
        scheduler.start([*dict.fromkeys([self.baseline, self.best, *candidates])])
        active = candidates
        for turn in range(1, _MOST_TURNS + 1):
            self.context.report_progress(activity)
            # A baseline that is far behind needs few turns, and they can be long.
            skip_baseline = (
                turn > LEAST_TURNS
                and self.baseline not in active
                and self.speedup(self.best, self.baseline) > _FAR_AHEAD
            )
            others = [each for each in (self.best, *active) if each is not self.baseline]
            scheduler.round(self.baseline, others, skip_baseline)
            active = list(filter(self._is_worth_measuring, active))
            if turn == 1:
                self.time_jobs(self.best, *active)
            active = rule(active, turn)
            if not active:
                break
        require(self.baseline)
        for candidate in candidates:
            # A bug of ours in one setting costs only that setting, but must not hide in its trial.
            if candidate.failure and candidate.failure.is_internal_error:
                self.context.warnings.append(candidate.failure.message)
        if new_workers:
            latest = (time.monotonic() - started) / new_workers
            self.seconds_per_setting = (self.seconds_per_setting + latest) / 2

    def _is_worth_measuring(self, candidate: Candidate) -> bool:
        """Tell whether it runs and differs from the best. Fail it if all the data would not fit."""
        if candidate.failure:
            return False
        if not memory.holds(self.context.trial(candidate).peak_host_memory or 0):
            candidate.failure = Failure("out_of_memory", TOO_LARGE_ON_ALL_DATA)
            return False
        return candidate.in_effect != self.best.in_effect

    def time_jobs(self, *candidates: Candidate) -> None:
        """Time validation and callbacks, unless a setting with the same kind of job has had that.

        Some knobs change a job's other costs by less than their noise, so in the search they share
        those costs. The winner's are timed afresh.
        """
        timed = [candidate for candidate in self.candidates.values() if candidate.costs]
        self.context.scheduler.time_jobs(
            [*dict.fromkeys([self.baseline, *timed, *candidates])],
            irrelevant=Trait.TRAINING_DATA_ONLY | Trait.HARDLY_AFFECTS_JOB,
        )

    def refuse(self, name: str, reason: str) -> None:
        """Fail each setting with this knob, since its speed is no gain that the user can have."""
        self.refused.add(name)
        for candidate in self.candidates.values():
            if name in candidate.in_effect.to_dict() and not candidate.failure:
                candidate.failure = Failure("failed", f"With {name}, {reason}.")

    def stop_others(self) -> None:
        """End the workers of all settings but the baseline and the best."""
        for candidate in self.candidates.values():
            if candidate not in {self.baseline, self.best}:
                candidate.stop()


def is_gain(ratio: Measurement | None) -> bool:
    """Tell whether its 95% interval shows a gain, by the same rule as a verdict."""
    return ratio is not None and verdict_on(ratio.interval) == "faster"


def is_decided(ratio: Measurement | None) -> bool:
    """Tell whether it shows a gain, or more turns would hardly show one."""
    if not (ratio and ratio.interval):
        return False
    return is_gain(ratio) or ratio.value < 1 or ratio.interval[1] < _TOO_SMALL
