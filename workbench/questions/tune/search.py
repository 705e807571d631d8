"""Short heats against the best setting so far, within a deadline."""

import dataclasses
import threading
import time
from typing import Any

from workbench.config import Config
from workbench.measure.candidate import Arm
from workbench.measure.context import Inquiry, require
from workbench.measure.statistics import Estimate
from workbench.protocol.messages import Failure
from workbench.runner import memory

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
    def __init__(self, inquiry: Inquiry, deadline: Deadline) -> None:
        self.inquiry, self.deadline = inquiry, deadline
        # Without the limit, so that a baseline above it is still measured.
        self.unlimited = dataclasses.replace(inquiry.question.limits, max_memory=None)
        self.baseline = self.best = inquiry.arm(Config(), self.unlimited, planning="brief")
        self.arms: dict[Config, Arm] = {Config(): self.baseline}
        self.arm_seconds = 2.0  # what it has taken to try a setting

    @property
    def room(self) -> int:
        """How many more settings there is time for."""
        return max(0, int(self.deadline.left / self.arm_seconds))

    def arm(self, config: Config) -> Arm:
        if config not in self.arms:
            self.arms[config] = self.inquiry.arm(config, planning="brief")
        return self.arms[config]

    def ratio(self, arm: Arm, other: Arm, alpha: float = 0.05) -> Estimate | None:
        return None if arm.failure or other.failure else self.inquiry.heat.ratio(arm, other, alpha)

    def over(self, arm: Arm, other: Arm) -> float:
        return ratio.value if (ratio := self.ratio(arm, other)) else 0.0

    def untried(self, configs: list[Config]) -> list[Config]:
        """Without the values that failed, did nothing or lost by far beside other knobs."""
        hopeless: set[tuple[str, Any]] = set()
        for config, arm in self.arms.items():
            new = config.to_dict().items() - self.best.config.to_dict().items()
            if len(new) == 1 and (arm.failure or 0 < self.over(arm, self.best) < 0.85):
                hopeless |= new
            hopeless |= {(name, getattr(config, name)) for name in arm.ignored}
        return [config for config in configs if config not in self.arms and not hopeless & config.to_dict().items()]

    def challenge(self, configs: list[Config], promote: bool = True) -> list[Arm]:
        """The settings that beat the best so far, fastest first. With `promote`, the first becomes the best."""
        best, arms = self.best, [self.arm(config) for config in configs]
        try:
            self.race(arms, "searching", GAIN)
        finally:  # also at the deadline
            better = [arm for arm in arms if self.over(arm, best) > GAIN and len(arm.turns) >= _LEAST_TURNS]
            better.sort(key=lambda arm: -self.over(arm, best))
            self.best = better[0] if better and promote else best
            self.rest()
        return better

    def race(self, arms: list[Arm], activity: str, worth: float) -> None:
        """Turns beside the best so far, until it is plain for each arm whether it is `worth` times as fast."""
        heat, best, active, started = self.inquiry.heat, self.best, list(arms), time.monotonic()
        cold = sum(arm.needs_worker for arm in arms)
        if not arms:
            return
        heat.start([*dict.fromkeys([self.baseline, best, *arms])])
        for turn in range(1, _MOST_TURNS + 1):
            self.inquiry.tell(activity)
            # A baseline that is far behind needs few turns, and they can be long.
            resting = turn > _LEAST_TURNS and self.baseline not in active and self.over(best, self.baseline) > 1.5
            heat.round(self.baseline, [arm for arm in (best, *active) if arm is not self.baseline], resting)
            active = [arm for arm in active if self._fits(arm)]
            leader = max([best, *active], key=lambda arm: self.over(arm, best)) if worth > 1 else best
            active = [arm for arm in active if turn < 2 or self.over(arm, leader) > 1 / _FAR]
            if turn >= _LEAST_TURNS:
                active = [arm for arm in active if arm is leader or not self._is_plain(arm, leader, min(1, worth))]
            if not active or (turn >= _LEAST_TURNS and active == [leader] and self._is_plain(leader, best, worth)):
                break
        require(self.baseline)
        if cold:
            self.arm_seconds = (self.arm_seconds + (time.monotonic() - started) / cold) / 2

    def rest(self) -> None:
        for arm in self.arms.values():
            if arm not in {self.baseline, self.best}:
                arm.stop()

    def _fits(self, arm: Arm) -> bool:
        if not arm.failure and not memory.holds(self.inquiry.trial(arm).peak_host_memory or 0):
            arm.failure = Failure("out_of_memory", "On all the data, this would not fit in this machine's memory.")
        return not arm.failure

    def _is_plain(self, arm: Arm, other: Arm, worth: float) -> bool:
        ratio = self.ratio(arm, other, alpha=0.2)
        return bool(ratio and ratio.interval and not ratio.interval[0] < worth < ratio.interval[1])
