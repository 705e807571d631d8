"""Is it faster? The baseline and the candidates take short turns in random order, until each verdict is clear."""

import dataclasses
import datetime
import math
import time

from workbench.config import Config
from workbench.measure import statistics, workers
from workbench.measure.candidate import Arm
from workbench.measure.cluster import FOR_THE_CHIEF, follow_bursts, hosts_for
from workbench.measure.options import OnProgress, Progress, Question
from workbench.measure.scheduler import MOST_AT_ONCE, Heat
from workbench.protocol.messages import Failure
from workbench.results.trial import Comparison, Trial
from workbench.runner import quiet
from workbench.runner.process import Cancelled

_PATIENCE = 25.0  # seconds for a comparison, at effort 1, after which no close call gets a further look


def compare(question: Question, on_progress: OnProgress, patience: float = math.inf) -> Comparison:
    """Measure. After a cancel or an interrupt, the unfinished trials are "cancelled" and keep their numbers."""
    race = _Race(question, on_progress, min(patience, _PATIENCE))
    if question.hosts and question.hosts.rank:
        return race.as_follower(follow_bursts(question, on_progress))
    try:
        with quiet.sole_measurement(question.limits.cancel, lambda: race.tell("waiting for another measurement")):
            try:
                race.run()
            finally:
                for arm in (*race.candidates, race.baseline):
                    arm.stop(keep_warm=True)
    except (Cancelled, KeyboardInterrupt):
        question.limits.cancel.set()  # a question that this one is part of must end too
    return race.comparison()


def _share_done(first_looks: float) -> float:
    """Most verdicts come at the first look; each later turn closes part of what remains."""
    return 0.7 * first_looks if first_looks <= 1 else 1 - 0.3 / first_looks


class _Race:
    def __init__(self, question: Question, on_progress: OnProgress, patience: float) -> None:
        self.question, self.on_progress, self.patience = question, on_progress, patience
        self.reference = question.against or question.subject
        self.baseline = Arm(self.reference.folder, question.baseline, question.limits)
        self.candidates = list(map(self._arm, question.configs))
        # The tasks of a real cluster have one port each, and join once for each setting, in the order asked.
        self.looks = [look for look in statistics.looks(question.effort) if not (look.fresh and question.hosts)]
        self.at_once = 1 if question.hosts else MOST_AT_ONCE
        self.heat = Heat(self.tell)
        self.warnings: dict[str, None] = {}
        self.started = datetime.datetime.now(datetime.UTC)

    def _arm(self, config: Config) -> Arm:
        hosts = hosts_for(self.question, config)
        return Arm(self.question.subject.folder, config, self.question.limits, **{"hosts": hosts} if hosts else {})

    def as_follower(self, failures: dict[Config, Failure]) -> Comparison:
        comparison = self.comparison()

        def worked(trial: Trial) -> Trial:
            outcome = failures.get(trial.config) or Failure("ok", FOR_THE_CHIEF)
            return dataclasses.replace(trial, status=outcome.status, message=outcome.message)

        return dataclasses.replace(
            comparison, baseline=worked(comparison.baseline), trials=list(map(worked, comparison.trials))
        )

    def run(self) -> None:
        self.warnings |= dict.fromkeys(self.heat.disturbances())
        ordered = sorted(self.candidates, key=lambda arm: not hosts_for(self.question, arm.config))
        for first in range(0, len(ordered) or 1, self.at_once):
            group = ordered[first : first + self.at_once]
            self._in_turns(group)
            crowded = group if self.baseline.crowded else [arm for arm in group if arm.crowded]
            if crowded or self.baseline.crowded:
                self._in_whole_bursts(crowded)
        self.warnings |= dict.fromkeys(self.heat.disturbances())

    def _in_turns(self, group: list[Arm]) -> None:
        active, rounds, began = list(group), 0, time.monotonic()
        patience = self.patience * self.question.effort * len(group) / max(1, len(self.candidates))
        for look in self.looks:
            if look.fresh or not rounds:
                # A lone pair does not trace side by side, since their start-ups are compared.
                self.heat.start([self.baseline, *active], look.fresh, alone=not look.fresh)
            while rounds < look.turns:
                active = [arm for arm in active if not arm.failure]
                baseline_settled = self.baseline.failure or len(self.baseline.turns) >= self.looks[0].turns
                if self.baseline.crowded or (baseline_settled and not active):
                    return
                self.heat.round(self.baseline, active)
                rounds += 1
                self.tell("measuring")
            last = look is self.looks[-1] or time.monotonic() - began > patience
            active = [arm for arm in active if not self._settle(arm, look, last)]
            if not active:
                return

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

    def tell(self, activity: str) -> None:
        arms = self.candidates or [self.baseline]
        shares = [1 if arm.done or arm.failure else _share_done(len(arm.turns) / self.looks[0].turns) for arm in arms]
        self.on_progress(Progress(activity, sum(shares) / len(arms), self.comparison))

    def comparison(self) -> Comparison:
        snapshot = self.question.subject.snapshot
        self.baseline.done = len(self.baseline.turns) >= self.looks[0].turns
        return Comparison(
            baseline=self.baseline.trial(self.reference.snapshot, is_baseline=True),
            trials=[arm.trial(snapshot) for arm in self.candidates],
            machine=self.question.subject.machine,
            started=self.started.isoformat(timespec="seconds"),
            seconds=(datetime.datetime.now(datetime.UTC) - self.started).total_seconds(),
            warnings=list(self.warnings),
        )
