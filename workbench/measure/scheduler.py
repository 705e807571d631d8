"""Arms that take turns together, so that the machine's drift falls on all alike."""

import random
from collections.abc import Callable, Sequence

from workbench.measure import statistics
from workbench.measure.candidate import Arm
from workbench.protocol.messages import Turn
from workbench.runner import quiet

MOST_AT_ONCE = 6  # candidates alive at once, however many there are
_BUSY_SHARE = 0.2


class Heat:
    def __init__(self, tell: Callable[[str], None]) -> None:
        self.load = quiet.LoadMeter()
        self._tell = tell
        self._rounds: list[dict[Arm, Turn]] = []
        self._order = random.Random()  # the user's seed must neither move nor fix the order

    def start(self, arms: Sequence[Arm], fresh: bool = False, alone: bool = False) -> None:
        """Bring each arm to its first turn. Tracing takes one core, so several trace at once unless `alone`."""
        for arm in arms:
            (arm.stop if fresh else arm.take_warm)()
            arm.blocks.append([])
        cold = [arm for arm in arms if arm.needs_worker]
        at_once = 1 if alone and len(cold) <= 2 else min(len(quiet.usable_cores()), MOST_AT_ONCE)
        for first in range(0, len(cold), at_once):
            together = cold[first : first + at_once]
            for arm in together:
                arm.launch()
            self._tell("starting fresh workers" if fresh else "starting")
            for arm in together:
                arm.await_trace()
            for arm in together:
                arm.start(lambda: self._tell("warming up"))

    def round(self, baseline: Arm, others: Sequence[Arm], resting: bool = False) -> None:
        """One turn each, in random order; none for a baseline that is `resting`."""
        turns, arms = {}, [*others] if resting else [baseline, *others]
        for arm in self._order.sample(arms, len(arms)):
            with self.load.turn():
                reading = arm.take_turn()
            if reading:
                self.load.discount(reading.cpu_seconds)
                turns[arm] = reading.turn
        for arm in others:
            if arm in turns and baseline in turns:
                arm.blocks[-1].append((turns[baseline], turns[arm]))
        self._rounds.append(turns)

    def ratio(self, new: Arm, old: Arm, alpha: float = 0.05) -> statistics.Estimate | None:
        """The speed of `new` over that of `old`, from the rounds that both took part in."""
        pairs = [(turns[old], turns[new]) for turns in self._rounds if old in turns and new in turns]
        return statistics.speedup([pairs], alpha) if pairs else None

    def disturbances(self) -> list[str]:
        found = ["Another kernel was measuring at the same time"] * quiet.others_measuring()
        if (share := self.load.foreign_share()) > _BUSY_SHARE:
            found.append(f"Other programs used {share:.0%} of the CPU")
        return [f"{cause}, which can disturb the measurement." for cause in found]
