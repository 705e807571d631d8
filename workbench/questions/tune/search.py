"""Measure settings for a few turns each against the best so far, within a deadline."""

import dataclasses
import threading
import time
from collections.abc import Callable
from typing import Any

from workbench.config import Config, changed
from workbench.measure.candidate import TOO_LARGE_ON_ALL_DATA, Candidate
from workbench.measure.context import RunContext, require
from workbench.measure.statistics import Measurement
from workbench.measure.whole_job import OF_TRAINING_DATA
from workbench.protocol.calls import Burst
from workbench.protocol.messages import Failure
from workbench.results.trial import verdict_on
from workbench.runner import memory

# Their start-up differs by less than its noise, so in the search they share it. The winner's is
# timed afresh.
_HARDLY_IN_JOB = OF_TRAINING_DATA | {"allocator", "threads"}
# If one is ignored once.
_FOR_GOOD = {"cache", "eager", "precompute", "trim_padding", "vectorize", "processes"}
GAIN = 1.03  # a setting must be this many times as fast as the best so far to replace it
_LEAST_TURNS, _MOST_TURNS = 3, 12
# A gain that is surely below this cannot be shown within the turns that a knob gets.
_TOO_SMALL = 1.08
_FAR = 2.0  # a setting that is this many times slower than the leader gets no further turn


class Deadline(threading.Event):
    """Set by the user's cancel, or by the clock."""

    def __init__(self, cancel: threading.Event, seconds: float) -> None:
        super().__init__()
        self.cancel, self._end = cancel, time.monotonic() + seconds
        self.held_back = 0.0  # seconds that a later phase needs

    @property
    def left(self) -> float:
        return self._end - self.held_back - time.monotonic()

    def extend(self, seconds: float) -> None:
        self._end += seconds

    def is_set(self) -> bool:
        return self.cancel.is_set() or self.left <= 0

    def set(self) -> None:
        if self.left > 0:
            self.cancel.set()


class Search:
    def __init__(self, context: RunContext, deadline: Deadline) -> None:
        self.context, self.deadline = context, deadline
        job = context.scheduler.job
        self._burst = Burst(planning="brief", times_first_epoch=bool(job and job.epochs))
        # Without the limit, so that a baseline above it is still measured.
        self.unlimited = dataclasses.replace(context.options.limits, max_memory=None)
        self.baseline = self.best = context.candidate(Config(), self.unlimited, burst=self._burst)
        self.candidates: dict[Config, Candidate] = {Config(): self.baseline}
        # The knobs that failed the last check, or that cannot be judged now.
        self.refused: set[str] = set()
        self.candidate_seconds = 2.0  # a running estimate of the time that trying one setting takes

    @property
    def room(self) -> int:
        """How many more settings there is time for."""
        return max(0, int(self.deadline.left / self.candidate_seconds))

    @property
    def has_winner(self) -> bool:
        return self.best is not self.baseline

    def candidate(self, config: Config) -> Candidate:
        if config not in self.candidates:
            self.candidates[config] = self.context.candidate(config, burst=self._burst)
        return self.candidates[config]

    def ratio(
        self, candidate: Candidate, other: Candidate, alpha: float = 0.05
    ) -> Measurement | None:
        """Of the whole jobs where they are timed, and else of the steps."""
        steps = (
            None
            if candidate.failure or other.failure
            else self.context.scheduler.ratio(candidate, other, alpha)
        )
        return steps and (candidate.job_ratio(other, steps) or steps)

    def speedup(self, candidate: Candidate, other: Candidate) -> float:
        """The speed of `candidate` over that of `other`; 0 if either failed or they never took turns together."""
        return ratio.value if (ratio := self.ratio(candidate, other)) else 0.0

    def untried(self, configs: list[Config]) -> list[Config]:
        """The new ones among `configs`, less any with a knob value that has failed, had no effect or lost by far."""
        hopeless: set[tuple[str, Any]] = set()
        for config, candidate in self.candidates.items():
            new = config.to_dict().items() - self.best.config.to_dict().items()
            if len(new) == 1 and (
                candidate.failure or 0 < self.speedup(candidate, self.best) < 0.85
            ):
                hopeless |= new
            hopeless |= {(name, getattr(config, name)) for name in candidate.ignored}
        ignored = {name for candidate in self.candidates.values() for name in candidate.ignored}
        configs = [
            changed(config, **dict.fromkeys(ignored & _FOR_GOOD | self.refused))
            for config in configs
        ]
        tried = {*self.candidates, *map(in_effect, self.candidates.values())}
        unseen = [config for config in dict.fromkeys(configs) if config not in tried]
        return [config for config in unseen if not hopeless & config.to_dict().items()]

    def try_settings(self, configs: list[Config], promote: bool = True) -> list[Candidate]:
        """The settings that beat the best so far, fastest first.

        With `promote`, the first becomes the best.
        """
        best, candidates = self.best, [self.candidate(config) for config in configs]
        try:
            self._take_turns(candidates, "searching", self._still_racing)
        finally:  # also at the deadline
            measured = [
                candidate for candidate in candidates if len(candidate.turns) >= _LEAST_TURNS
            ]
            better = [candidate for candidate in measured if self.speedup(candidate, best) > GAIN]
            better.sort(key=lambda candidate: -self.speedup(candidate, best))
            self.best = better[0] if better and promote else best
            self.stop_others()
        return better

    def weigh(self, candidates: list[Candidate]) -> None:
        """Take turns with the best so far, until it has shown a gain over each candidate or cannot."""
        self._take_turns(candidates, "trying each knob's worth", self._still_weighing)

    def _take_turns(
        self,
        candidates: list[Candidate],
        activity: str,
        undecided: Callable[[list[Candidate], int], list[Candidate]],
    ) -> None:
        """Give turns to the candidates that `undecided` returns, to the best so far and to the baseline."""
        if not candidates:
            return
        scheduler, best = self.context.scheduler, self.best
        started = time.monotonic()
        cold = sum(candidate.needs_worker for candidate in candidates)
        scheduler.start([*dict.fromkeys([self.baseline, best, *candidates])])
        active = list(candidates)
        for turn in range(1, _MOST_TURNS + 1):
            self.context.report_progress(activity)
            # A baseline that is far behind needs few turns, and they can be long.
            skip = (
                turn > _LEAST_TURNS
                and self.baseline not in active
                and self.speedup(best, self.baseline) > 1.5
            )
            others = [candidate for candidate in (best, *active) if candidate is not self.baseline]
            scheduler.round(self.baseline, others, skip_baseline=skip)
            active = [
                each for each in active if self._fits(each) and in_effect(each) != in_effect(best)
            ]
            if turn == 1:
                self.time_jobs([best, *active])
            active = undecided(active, turn)
            if not active:
                break
        require(self.baseline)
        # A bug of ours in one setting costs only that setting, but must not hide among the trials.
        failures = [candidate.failure for candidate in candidates if candidate.failure]
        self.context.warnings += [
            failure.message for failure in failures if failure.is_internal_error
        ]
        if cold:
            self.candidate_seconds = (
                self.candidate_seconds + (time.monotonic() - started) / cold
            ) / 2

    def _still_racing(self, active: list[Candidate], turn: int) -> list[Candidate]:
        leader = max([self.best, *active], key=lambda candidate: self.speedup(candidate, self.best))
        if turn > 1:
            active = [
                candidate for candidate in active if self.speedup(candidate, leader) > 1 / _FAR
            ]
        if turn < _LEAST_TURNS:
            return active
        active = [
            candidate
            for candidate in active
            if candidate is leader or not self._differ(candidate, leader)
        ]
        is_over = active == [leader] and _is_decided(self.ratio(leader, self.best))
        return [] if is_over else active

    def _still_weighing(self, active: list[Candidate], turn: int) -> list[Candidate]:
        if turn < _LEAST_TURNS:
            return active
        return [
            candidate for candidate in active if not _is_decided(self.ratio(self.best, candidate))
        ]

    def time_jobs(self, candidates: list[Candidate]) -> None:
        timed = [
            candidate
            for candidate in self.candidates.values()
            if candidate.costs and candidate is not self.baseline
        ]
        self.context.scheduler.time_jobs(
            [*dict.fromkeys([self.baseline, *timed, *candidates])], _HARDLY_IN_JOB
        )

    def refuse(self, name: str, reason: str) -> None:
        """Fail each setting with this knob, since its speed is no gain that the user can have."""
        self.refused.add(name)
        for candidate in self.candidates.values():
            if name in in_effect(candidate).to_dict():
                candidate.failure = candidate.failure or Failure(
                    "failed", f"With {name}, {reason}."
                )

    def stop_others(self) -> None:
        for candidate in self.candidates.values():
            if candidate not in {self.baseline, self.best}:
                candidate.stop()

    def _fits(self, candidate: Candidate) -> bool:
        if not candidate.failure and not memory.holds(
            self.context.trial(candidate).peak_host_memory or 0
        ):
            candidate.failure = Failure("out_of_memory", TOO_LARGE_ON_ALL_DATA)
        return not candidate.failure

    def _differ(self, candidate: Candidate, other: Candidate) -> bool:
        ratio = self.ratio(candidate, other, alpha=0.2)
        return bool(ratio and ratio.interval and not ratio.interval[0] < 1 < ratio.interval[1])


def in_effect(candidate: Candidate) -> Config:
    return changed(candidate.config, **dict.fromkeys(candidate.ignored))


def is_gain(ratio: Measurement | None) -> bool:
    """Whether its 95% interval shows a gain, by the same rule as a verdict."""
    return ratio is not None and verdict_on(ratio.interval) == "faster"


def _is_decided(ratio: Measurement | None) -> bool:
    """Whether it shows a gain, or more turns would hardly show one."""
    if not (ratio and ratio.interval):
        return False
    return is_gain(ratio) or ratio.value < 1 or ratio.interval[1] < _TOO_SMALL
