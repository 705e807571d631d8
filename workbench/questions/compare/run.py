"""Run `compare`: the baseline and the settings take short turns, until each verdict is clear."""

import dataclasses
import datetime
import math
import time
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

from workbench.config import Config
from workbench.config.values import positive, read_argument
from workbench.errors import BadValueError
from workbench.measure import statistics
from workbench.measure.arguments import TIMEOUT, Size, checked, in_launched_cluster, read_options
from workbench.measure.candidate import Candidate
from workbench.measure.cluster import FOR_THE_CHIEF, follow_bursts, hosts_for
from workbench.measure.context import measuring_alone
from workbench.measure.options import OnProgress, Progress, RunOptions, Task, WorkloadInfo
from workbench.measure.scheduler import MOST_AT_ONCE, TurnScheduler
from workbench.protocol.calls import Burst
from workbench.protocol.job_costs import TimeJob
from workbench.protocol.messages import Failure
from workbench.questions.compare.record import Comparison
from workbench.results.trial import Trial
from workbench.runner.process import Cancelled

# Seconds, at effort 1, after which a comparison gives close calls no further interim test.
_PATIENCE = 25.0
# Given what is measured so far, this returns one more setting to measure, or None.
Extend = Callable[[Comparison], Config | None]


def compare_task(
    workload: WorkloadInfo,
    configs: Sequence[Config],
    effort: float = 1,
    max_memory: Size = None,
    timeout: float = TIMEOUT,
    join_timeout: float | None = None,
) -> Task[Comparison]:
    """Check the arguments. With a `join_timeout`, join the cluster that the environment names."""
    options = dataclasses.replace(
        read_options(workload, None, timeout, max_memory),
        configs=[checked(workload, config) for config in configs],
        effort=read_argument("effort", positive, effort),
        may_stop_early=True,
    )
    if join_timeout is not None:
        options = in_launched_cluster(options, join_timeout)
    return Task(options, compare)


def against_older(task: Task[Comparison], old: WorkloadInfo) -> Task[Comparison]:
    """Return the same comparison, with another version of the code as its baseline."""
    if old.snapshot == task.options.workload.snapshot:
        raise BadValueError("against is this very Workbench. Make another one of the old code.")
    configs = task.options.configs or [Config()]
    return Task(dataclasses.replace(task.options, against=old, configs=configs), task.work)


def compare(
    options: RunOptions,
    on_progress: OnProgress,
    patience: float = math.inf,
    extend: Extend = lambda _: None,
) -> Comparison:
    """Measure each setting against the baseline.

    After a cancel or an interrupt, the unfinished trials are "cancelled" and keep their numbers.
    """
    run = _ComparisonRun(options, on_progress, min(patience, _PATIENCE))
    if options.hosts and options.hosts.rank:
        return run.as_follower(follow_bursts(options, on_progress))
    try:
        with measuring_alone(options, lambda waiting: run.report_progress(waiting.activity)):
            try:
                run.run(extend)
            finally:
                for candidate in (*run.candidates, run.baseline):
                    candidate.stop(keep_warm=True)
    except (Cancelled, KeyboardInterrupt):
        options.limits.cancel.set()  # if this question is nested in another, that one must end too
    return run.comparison()


def _share_done(candidate: Candidate, first_test_turns: int) -> float:
    """Estimate how far a candidate has got, from 0 to 1.

    Most verdicts come at the first interim test, which counts as 70%. Each later turn adds a part
    of the rest.
    """
    if candidate.done or candidate.failure:
        return 1
    reached = len(candidate.turns) / first_test_turns
    return 0.7 * reached if reached <= 1 else 1 - 0.3 / reached


class _ComparisonRun:
    def __init__(self, options: RunOptions, on_progress: OnProgress, patience: float) -> None:
        self.options = options
        self.on_progress = on_progress
        self.patience = patience
        self.reference = options.against or options.workload
        self.baseline = Candidate(self.reference.folder, options.config, options.limits)
        self.candidates = list(map(self._candidate, options.configs))
        may_stop_early = options.may_stop_early and bool(options.configs)
        tests = statistics.interim_tests(options.effort, may_stop_early)
        self.least_turns = tests[0].turns
        self.burst_turns = next(test.turns for test in tests if not test.early)
        # The tasks of a real cluster have one port each, and join once for each setting, in the
        # order asked.
        self.interim_tests = [test for test in tests if not (test.fresh and options.hosts)]
        self.at_once = 1 if options.hosts else MOST_AT_ONCE
        self.scheduler = TurnScheduler(options, self.report_progress, self.burst_turns)
        self.scheduler.job = TimeJob(options.workload.job_epochs, options.callbacks)
        self.warnings = dict.fromkeys(options.warnings)
        self.started = datetime.datetime.now(datetime.UTC)

    def _candidate(self, config: Config) -> Candidate:
        burst = Burst(hosts=hosts_for(self.options, config))
        return Candidate(self.options.workload.folder, config, self.options.limits, burst)

    def as_follower(self, failures: dict[Config, Failure]) -> Comparison:
        comparison = self.comparison()

        def with_outcome(trial: Trial) -> Trial:
            outcome = failures.get(trial.config) or Failure("ok", FOR_THE_CHIEF)
            return dataclasses.replace(trial, **outcome.fields())

        return dataclasses.replace(
            comparison,
            baseline=with_outcome(comparison.baseline),
            trials=list(map(with_outcome, comparison.trials)),
            worked_for_chief=True,
        )

    def _groups(self, extend: Extend) -> Iterator[list[Candidate]]:
        ordered = sorted(
            self.candidates, key=lambda candidate: not hosts_for(self.options, candidate.config)
        )
        for first in range(0, len(ordered) or 1, self.at_once):
            yield ordered[first : first + self.at_once]
        while config := extend(self.comparison()):
            self.candidates.append(self._candidate(config))
            yield self.candidates[-1:]

    def run(self, extend: Extend) -> None:
        self.warnings |= dict.fromkeys(self.scheduler.disturbances())
        for group in self._groups(extend):
            self._in_turns(group)
            # The jobs are timed last, so that the progress shows the verdicts meanwhile.
            self.scheduler.time_jobs([self.baseline, *group])
            for candidate in group:
                candidate.stop(keep_warm=True)
        self.warnings |= dict.fromkeys(self.scheduler.disturbances())

    def _in_turns(self, group: list[Candidate]) -> None:
        active = group
        rounds = 0
        began = time.monotonic()
        patience = self.patience * self.options.effort * len(group) / max(1, len(self.candidates))
        # A single pair of workers traces one after the other, since their start-up times are
        # compared.
        self.scheduler.start([self.baseline, *active], alone=True)
        tests = self.interim_tests
        if self.options.crowding.one_at_a_time:  # bursts are dear, so there are a few, and one test
            bursts = max(2, round(3 * self.options.effort))
            tests = [statistics.InterimTest(bursts * self.burst_turns, 0.05, fresh=False)]
        for test in tests:
            if test.fresh:
                self.scheduler.start([self.baseline, *active], fresh=True)
            while rounds < test.turns:
                active = [candidate for candidate in active if not candidate.failure]
                baseline_is_done = (
                    self.baseline.failure or len(self.baseline.turns) >= self.least_turns
                )
                if baseline_is_done and not active:
                    return
                self.scheduler.round(self.baseline, active)
                rounds += 1
                self.report_progress("measuring")
            last = test is tests[-1] or time.monotonic() - began > patience
            active = [candidate for candidate in active if not self._settle(candidate, test, last)]
            if not active:
                return

    def _settle(self, candidate: Candidate, test: statistics.InterimTest, last: bool) -> bool:
        """Apply an interim test to the candidate, and return whether it needs no more turns."""
        candidate.alpha = test.alpha
        speedup = candidate.speedup()
        if test.early:
            candidate.done = bool(speedup and statistics.is_large(speedup.interval))
        else:
            clear = speedup is None or statistics.settled(speedup.interval, self.options.effort)
            candidate.done = last or clear or candidate.changes_nothing
        if candidate.failure or (candidate.done and candidate.is_in_processes):
            candidate.stop(keep_warm=True)
        return candidate.done or candidate.failure is not None

    def report_progress(self, activity: str) -> None:
        candidates = self.candidates or [self.baseline]
        done = fmean(_share_done(candidate, self.burst_turns) for candidate in candidates)
        self.on_progress(Progress(activity, done, self.comparison))

    def comparison(self) -> Comparison:
        self.baseline.done = len(self.baseline.turns) >= self.least_turns
        baseline = self.baseline.trial(self.reference.snapshot, is_baseline=True)
        baseline.notes.extend(self.reference.remarks)
        return Comparison(
            baseline=baseline,
            trials=[each.trial(self.options.workload.snapshot) for each in self.candidates],
            machine=self.options.workload.machine,
            started=self.started.isoformat(timespec="seconds"),
            seconds=(datetime.datetime.now(datetime.UTC) - self.started).total_seconds(),
            warnings=list(self.warnings),
            swept=list(self.options.swept),
        )
