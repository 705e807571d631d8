"""Short heats against the best setting so far, within a deadline."""

import dataclasses
import threading
import time
from typing import Any

from workbench.config import Config
from workbench.measure.candidate import Candidate
from workbench.measure.context import RunContext, require
from workbench.measure.statistics import Estimate
from workbench.protocol.calls import Burst
from workbench.protocol.messages import Failure
from workbench.runner import memory

_BRIEF = Burst(planning="brief")
GAIN = 1.03  # a challenger must win by so much
_LEAST_TURNS, _MOST_TURNS = 3, 12
_FAR = 2.0  # a setting that is so many times behind needs no further turn


class Deadline(threading.Event):
    """Set by the user's cancel, or by the clock."""

    def __init__(self, cancel: threading.Event, seconds: float) -> None:
        super().__init__()
        self.cancel, self._end = cancel, time.monotonic() + seconds
        self.held_back = 0.0  # seconds that a later phase needs

    @property
    def left(self) -> float:
        return self._end - self.held_back - time.monotonic()

    def is_set(self) -> bool:
        return self.cancel.is_set() or self.left <= 0

    def set(self) -> None:
        if self.left > 0:
            self.cancel.set()


class Search:
    def __init__(self, context: RunContext, deadline: Deadline) -> None:
        self.context, self.deadline = context, deadline
        # Without the limit, so that a baseline above it is still measured.
        self.unlimited = dataclasses.replace(context.options.limits, max_memory=None)
        self.baseline = self.best = context.candidate(Config(), self.unlimited, burst=_BRIEF)
        self.candidates: dict[Config, Candidate] = {Config(): self.baseline}
        self.candidate_seconds = 2.0  # what it has taken to try a setting

    @property
    def room(self) -> int:
        """How many more settings there is time for."""
        return max(0, int(self.deadline.left / self.candidate_seconds))

    def candidate(self, config: Config) -> Candidate:
        if config not in self.candidates:
            self.candidates[config] = self.context.candidate(config, burst=_BRIEF)
        return self.candidates[config]

    def ratio(self, candidate: Candidate, other: Candidate, alpha: float = 0.05) -> Estimate | None:
        return None if candidate.failure or other.failure else self.context.scheduler.ratio(candidate, other, alpha)

    def over(self, candidate: Candidate, other: Candidate) -> float:
        return ratio.value if (ratio := self.ratio(candidate, other)) else 0.0

    def untried(self, configs: list[Config]) -> list[Config]:
        """Without the values that failed, did nothing or lost by far beside other knobs."""
        hopeless: set[tuple[str, Any]] = set()
        for config, candidate in self.candidates.items():
            new = config.to_dict().items() - self.best.config.to_dict().items()
            if len(new) == 1 and (candidate.failure or 0 < self.over(candidate, self.best) < 0.85):
                hopeless |= new
            hopeless |= {(name, getattr(config, name)) for name in candidate.ignored}
        return [
            config for config in configs if config not in self.candidates and not hopeless & config.to_dict().items()
        ]

    def challenge(self, configs: list[Config], promote: bool = True) -> list[Candidate]:
        """The settings that beat the best so far, fastest first. With `promote`, the first becomes the best."""
        best, candidates = self.best, [self.candidate(config) for config in configs]
        try:
            self.race(candidates, "searching", GAIN)
        finally:  # also at the deadline
            better = [
                candidate
                for candidate in candidates
                if self.over(candidate, best) > GAIN and len(candidate.turns) >= _LEAST_TURNS
            ]
            better.sort(key=lambda candidate: -self.over(candidate, best))
            self.best = better[0] if better and promote else best
            self.rest()
        return better

    def race(self, candidates: list[Candidate], activity: str, worth: float) -> None:
        """Turns beside the best so far, until it is plain for each arm whether it is `worth` times as fast."""
        scheduler, best, active, started = self.context.scheduler, self.best, list(candidates), time.monotonic()
        cold = sum(candidate.needs_worker for candidate in candidates)
        if not candidates:
            return
        scheduler.start([*dict.fromkeys([self.baseline, best, *candidates])])
        for turn in range(1, _MOST_TURNS + 1):
            self.context.tell(activity)
            # A baseline that is far behind needs few turns, and they can be long.
            resting = turn > _LEAST_TURNS and self.baseline not in active and self.over(best, self.baseline) > 1.5
            scheduler.round(
                self.baseline, [candidate for candidate in (best, *active) if candidate is not self.baseline], resting
            )
            active = [candidate for candidate in active if self._fits(candidate)]
            leader = max([best, *active], key=lambda candidate: self.over(candidate, best)) if worth > 1 else best
            active = [candidate for candidate in active if turn < 2 or self.over(candidate, leader) > 1 / _FAR]
            if turn >= _LEAST_TURNS:
                active = [
                    candidate
                    for candidate in active
                    if candidate is leader or not self._is_plain(candidate, leader, min(1, worth))
                ]
            if not active or (turn >= _LEAST_TURNS and active == [leader] and self._is_plain(leader, best, worth)):
                break
        require(self.baseline)
        if cold:
            self.candidate_seconds = (self.candidate_seconds + (time.monotonic() - started) / cold) / 2

    def rest(self) -> None:
        for candidate in self.candidates.values():
            if candidate not in {self.baseline, self.best}:
                candidate.stop()

    def _fits(self, candidate: Candidate) -> bool:
        if not candidate.failure and not memory.holds(self.context.trial(candidate).peak_host_memory or 0):
            candidate.failure = Failure(
                "out_of_memory", "On all the data, this would not fit in this machine's memory."
            )
        return not candidate.failure

    def _is_plain(self, candidate: Candidate, other: Candidate, worth: float) -> bool:
        ratio = self.ratio(candidate, other, alpha=0.2)
        return bool(ratio and ratio.interval and not ratio.interval[0] < worth < ratio.interval[1])
