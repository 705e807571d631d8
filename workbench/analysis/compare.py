"""Is it faster? The baseline and the candidates take short turns in random order, until each verdict is clear."""

import datetime
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from workbench.analysis import workers
from workbench.analysis.arm import Arm
from workbench.config import Config
from workbench.records import statistics
from workbench.records.comparison import Comparison
from workbench.records.context import Machine, Snapshot
from workbench.runner import quiet
from workbench.runner.process import Cancelled, Limits

_GROUP = 6  # candidates alive at once, however many there are
_PATIENCE = 25.0  # seconds for a comparison, at effort 1, after which no close call gets a further look
_BUSY_SHARE = 0.2


@dataclass(frozen=True)
class Progress:
    activity: str
    done: float  # 0 to 1
    so_far: Callable[[], Comparison]


@dataclass(frozen=True)
class Question:
    workload: Path
    snapshot: Snapshot
    machine: Machine
    configs: Sequence[Config]
    effort: float
    limits: Limits


def compare(question: Question, on_progress: Callable[[Progress], None]) -> Comparison:
    """Measure. After a cancel or an interrupt, the unfinished trials are "cancelled" and keep their numbers."""
    race = _Race(question, on_progress)
    try:
        with quiet.sole_measurement(question.limits.cancel, lambda: race.tell("waiting for another measurement")):
            try:
                race.run()
            finally:
                for arm in (*race.candidates, race.baseline):
                    arm.stop(keep_warm=True)
    except (Cancelled, KeyboardInterrupt):
        pass
    return race.comparison()


class _Race:
    def __init__(self, question: Question, on_progress: Callable[[Progress], None]) -> None:
        self.question, self.on_progress = question, on_progress
        self.baseline, *self.candidates = (
            Arm(question.workload, config, question.limits) for config in (Config(), *question.configs)
        )
        self.looks = statistics.looks(question.effort)
        self.order = random.Random()  # the user's seed must neither move nor fix the order
        self.load = quiet.LoadMeter()
        self.warnings: dict[str, None] = {}
        self.started = datetime.datetime.now(datetime.UTC)

    def run(self) -> None:
        self._check_neighbours()
        for first in range(0, len(self.candidates) or 1, _GROUP):
            group = self.candidates[first : first + _GROUP]
            self._in_turns(group)
            crowded = group if self.baseline.crowded else [arm for arm in group if arm.crowded]
            if crowded or self.baseline.crowded:
                self._in_whole_bursts(crowded)
        self._check_neighbours()
        if (share := self.load.foreign_share()) > _BUSY_SHARE:
            self.warnings[f"Other programs used {share:.0%} of the CPU, which can disturb the measurement."] = None

    def _in_turns(self, group: list[Arm]) -> None:
        active, rounds, began = list(group), 0, time.monotonic()
        patience = _PATIENCE * self.question.effort * len(group) / max(1, len(self.candidates))
        for look in self.looks:
            if look.fresh or not rounds:
                self._new_block(active, look.fresh)
            while rounds < look.turns:
                active = [arm for arm in active if not arm.failure]
                baseline_settled = self.baseline.failure or len(self.baseline.turns) >= self.looks[0].turns
                if self.baseline.crowded or (baseline_settled and not active):
                    return
                self._round(active)
                rounds += 1
                self.tell("measuring")
            last = look is self.looks[-1] or time.monotonic() - began > patience
            active = [arm for arm in active if not self._settle(arm, look, last)]
            if not active:
                return

    def _new_block(self, active: list[Arm], fresh: bool) -> None:
        arms = [self.baseline, *active]
        for arm in arms:
            (arm.stop if fresh else arm.take_warm)()
            arm.blocks.append([])
        # Tracing takes one core, so several workers trace at once; but not a lone pair, whose start-ups are compared.
        cold = [arm for arm in arms if arm.needs_worker]
        at_once = min(len(quiet.usable_cores()), _GROUP) if fresh or len(cold) > 2 else 1
        for first in range(0, len(cold), at_once):
            together = cold[first : first + at_once]
            for arm in together:
                arm.launch()
            self.tell("starting fresh workers" if fresh else "starting")
            for arm in together:
                arm.await_trace()
            for arm in together:
                arm.start(lambda: self.tell("warming up"))

    def _round(self, active: list[Arm]) -> None:
        turns = {}
        for arm in self.order.sample([self.baseline, *active], len(active) + 1):
            with self.load.turn():
                reading = arm.take_turn()
            if reading:
                self.load.discount(reading.cpu_seconds)
                turns[arm] = reading.turn
        for arm in active:
            if arm in turns and self.baseline in turns:
                arm.blocks[-1].append((turns[self.baseline], turns[arm]))

    def _settle(self, arm: Arm, look: statistics.Look, last: bool) -> bool:
        """Whether this look is the arm's last."""
        arm.alpha = look.alpha
        speedup = arm.speedup()
        clear = speedup is None or statistics.settled(speedup.interval, self.question.effort)
        arm.done = last or clear or arm.changes_nothing
        if arm.done or arm.failure:
            arm.stop(keep_warm=True)
        return arm.done or arm.failure is not None

    def _in_whole_bursts(self, crowded: list[Arm]) -> None:
        """For workers that do not fit in memory together: one at a time, alternating."""
        self.baseline.stop()
        workers.warm.release()
        for arm in (*crowded, *([self.baseline] if self.baseline.crowded else [])):
            arm.forget()
            arm.least_spread, arm.alpha = statistics.DRIFT_SPREAD, 0.05
        turns = self.looks[0].turns
        for arm in crowded:
            for _ in range(max(2, round(3 * self.question.effort))):
                # The candidate first: most often it does not fit alone either.
                for side in (arm, self.baseline) if len(arm.blocks) % 2 == 0 else (self.baseline, arm):
                    if not arm.failure:
                        self._whole_burst(side, turns)
                if arm.failure or self.baseline.failure:
                    break
                arm.blocks.append(list(zip(self.baseline.turns[-turns:], arm.turns[-turns:], strict=True)))
            arm.done = True
            if arm.blocks:
                self.warnings["The workers did not fit in memory together and ran in alternate bursts."] = None
        if len(self.baseline.turns) < turns:
            self._whole_burst(self.baseline, turns)
        self.baseline.crowded = False

    def _whole_burst(self, arm: Arm, turns: int) -> None:
        self.tell("running one worker at a time")
        arm.start(lambda: None)
        for _ in range(turns):
            arm.take_turn()
        arm.stop()

    def _check_neighbours(self) -> None:
        if quiet.others_measuring():
            self.warnings["Another kernel was measuring at the same time, which can disturb the measurement."] = None

    def tell(self, activity: str) -> None:
        arms = self.candidates or [self.baseline]
        # Most verdicts come at the first look; each later turn closes part of what remains.
        shares = [1 if arm.done or arm.failure else 1 - 0.25 ** (len(arm.turns) / self.looks[0].turns) for arm in arms]
        self.on_progress(Progress(activity, sum(shares) / len(arms), self.comparison))

    def comparison(self) -> Comparison:
        snapshot = self.question.snapshot
        self.baseline.done = len(self.baseline.turns) >= self.looks[0].turns
        return Comparison(
            baseline=self.baseline.trial(snapshot, is_baseline=True),
            trials=[arm.trial(snapshot) for arm in self.candidates],
            machine=self.question.machine,
            started=self.started.isoformat(timespec="seconds"),
            seconds=(datetime.datetime.now(datetime.UTC) - self.started).total_seconds(),
            warnings=list(self.warnings),
        )
