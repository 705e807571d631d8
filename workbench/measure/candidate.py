"""`Candidate`: one Config in a comparison, with its current worker and all that was measured."""

import math
from collections.abc import Callable, Collection
from pathlib import Path
from statistics import median
from typing import Any, Literal

from workbench.config import Config, changed, own_classes
from workbench.config.knobs import KNOBS
from workbench.config.replication import IN_PROCESSES
from workbench.measure import statistics, workers
from workbench.measure.client import (
    RunFailed,
    WorkerClient,
    loss_as_failure,
    raise_if_cancelled,
    start_worker,
)
from workbench.measure.whole_job import TimedJob, job_ratio
from workbench.protocol.calls import Burst
from workbench.protocol.entry_point import Request
from workbench.protocol.job_costs import JobCosts, TimeJob
from workbench.protocol.messages import Failure, Readback, Traced, Turn, TurnReport
from workbench.results.context import Snapshot
from workbench.results.trial import Trial, verdict_on
from workbench.runner import memory
from workbench.runner.process import Limits, WorkerLost

_USUAL = Burst()
TOO_LARGE_ON_ALL_DATA = "On all the data, this would not fit in this machine's memory."


class Candidate:
    """A setting that takes timed turns. It may use several workers, one after the other.

    A worker goes through three phases. It loads the snapshot and is "tracing" the step; it pauses
    once it has "traced"; and after it has warmed up, it is "ready" to take a turn on each resume.
    """

    def __init__(
        self, snapshot: Path, config: Config, limits: Limits, burst: Burst | None = None
    ) -> None:
        """Any `burst` but the usual one is an experiment, whose workers are never reused."""
        self.snapshot = snapshot
        self.config = config
        self.limits = limits
        self.failure: Failure | None = None
        self.crowded = False  # it ran out of memory, maybe only because other workers held some
        self.done = False
        self.turns: list[Turn] = []
        # Its turns paired with those of `baseline`, in one block for each pair of processes.
        self.baseline: Candidate | None = None
        self.blocks: list[list[statistics.Pair]] = []
        self.alpha = statistics.interim_tests(1)[0].alpha
        self.least_spread = statistics.PROCESS_SPREAD
        # What the job costs besides its steps. Candidates with the same kind of job share this.
        self.costs: JobCosts | None = None
        self.job_problem = ""
        self._burst = burst or _USUAL
        self._began_warm = False
        self._phase: Literal["tracing", "traced", "warming", "ready"] = "ready"
        self._client: WorkerClient[Traced | TurnReport, Request | TimeJob] | None = None
        self._loss: WorkerLost | None = None  # how its latest failure ended the worker
        self._reports: list[TurnReport] = []  # the latest from each of its processes
        self._device_peaks: list[int] = []

    @property
    def changes_nothing(self) -> bool:
        """Whether it sets knobs, and every one was ignored."""
        return self.config != Config() and self.in_effect == Config()

    @property
    def in_effect(self) -> Config:
        """Its Config without the knobs that its worker ignored."""
        return changed(self.config, **dict.fromkeys(self.readback.ignored))

    @property
    def readback(self) -> Readback:
        return self._reports[-1].readback if self._reports else Readback()

    @property
    def ignored(self) -> dict[str, str]:
        return self.readback.ignored

    @property
    def batch_size(self) -> int:
        return self.readback.effective.batch_size or 1

    @property
    def rough_step_seconds(self) -> float:
        """The time of a step in the latest report, which may be a rough one from the warm-up."""
        return self.batch_size / self._reports[-1].turn.rate

    @property
    def call_examples(self) -> int:
        """The examples in one call of the training function, which may fuse several steps."""
        return self.batch_size * (self.readback.effective.steps_per_execution or 1)

    @property
    def is_in_processes(self) -> bool:
        return self.config.strategy in IN_PROCESSES

    @property
    def needs_worker(self) -> bool:
        return not (self.failure or self._client)

    @property
    def has_worker(self) -> bool:
        return self._client is not None

    def take_warm(self) -> None:
        """Reuse a paused worker of an earlier run with this snapshot and Config, if one is left."""
        if not self.needs_worker or self._burst != _USUAL:
            return
        if kept := workers.warm.take((self.snapshot, self.config)):
            worker, latest = kept
            assert latest
            self._client = WorkerClient(worker, self.limits)
            self._began_warm |= not self._reports
            self._reports.append(latest)
            self._phase = "ready"

    def launch(self) -> None:
        """Start a new worker, which loads and traces by itself while others do the same."""
        raise_if_cancelled(self.limits)
        self._phase = "tracing"
        self._loss = None
        if not self.turns:  # an earlier worker was ended before it measured anything
            self._reports.clear()
            self._began_warm = False
        needs_new_process = self._burst != _USUAL or any(
            KNOBS[name].of_process for name in self.config.to_dict()
        )
        if not needs_new_process and (spare := workers.warm.take((self.snapshot, None))):
            self._client = WorkerClient(spare[0], self.limits)
            self._client.resume(Request(self._burst, self.snapshot, self.config))
        else:
            self._client = start_worker(self._burst, self.snapshot, self.config, self.limits)

    def await_trace(self) -> None:
        if not self._client or self._phase != "tracing":
            return
        self._receive()
        # If the server that starts workers has died, try once more on a new one.
        if self._loss and self._loss.cause == "server":
            self.failure = None
            self.launch()
            self._receive()
        self._phase = "traced"

    def start(self, on_first_number: Callable[[], None] = lambda: None) -> None:
        """Bring a worker to its first turn, launching one if there is none."""
        if self.needs_worker:
            self.launch()
        self.await_trace()
        if not self._client or self._phase != "traced":
            return
        self._phase = "warming"  # interrupted now, it has unread reports and cannot be reused
        earlier_processes = len(self._reports)
        self._client.resume()
        while report := self._receive():
            self._reports[earlier_processes:] = [report]
            if report.paused:
                self._phase = "ready"
                return
            if not self.turns:
                on_first_number()

    def take_turn(self) -> TurnReport | None:
        if not self._client:
            return None
        raise_if_cancelled(self.limits)
        self._client.resume()
        report = self._receive(is_turn=True)
        if report:
            self._reports[-1] = report
            self.turns.append(report.turn)
            self._device_peaks.append(report.peak_device_memory or 0)
        return report

    def run_alone(self, turns: int) -> None:
        """Start a worker, take `turns` turns in a row, and stop it."""
        self.start()
        for _ in range(turns):
            self.take_turn()
        self.stop()

    def time_job(self, request: TimeJob) -> None:
        """Have the worker time one more round of validation and callbacks.

        A failure costs only the job's time.
        """
        if not self._client or self._phase != "ready":
            return
        raise_if_cancelled(self.limits)
        self._client.resume(request)
        try:
            report = self._client.receive()
            assert isinstance(report, TurnReport) and report.job
            self.job_problem = report.job.problem
            self.costs = None if self.job_problem else report.job
            self.readback.steady &= report.readback.steady
        except RunFailed as failed:
            self.costs = None
            self.job_problem = failed.failure.message
            if failed.failure.is_internal_error:
                self.failure = failed.failure
            self.stop()
        # validation_batch_size acts on nothing but the part that has just failed.
        if self.job_problem and self.config.validation_batch_size:
            self.failure = self.failure or Failure("failed", self.job_problem)
            self.stop()

    def stop(self, keep_warm: bool = False) -> None:
        """End its worker, or with `keep_warm` leave it to a later run if it can be reused."""
        client = self._client
        self._client = None
        if not client:
            return
        if keep_warm and self._is_reusable() and client.worker.is_paused():
            workers.warm.keep((self.snapshot, self.config), client.worker, self._reports[-1])
        else:
            client.close()

    def _is_reusable(self) -> bool:
        if self._phase != "ready" or not self._reports or self._burst != _USUAL:
            return False
        # A class that is named without its code, as in a results file, may be defined anew.
        return self.readback.steady and not own_classes.needed_by(self.config)

    def drop_if_ended(self) -> None:
        """Drop a worker that cannot take another turn, as after a cancel in the middle of one."""
        if self._client and not (self._phase == "ready" and self._client.worker.is_paused()):
            self.stop()

    def _receive(self, is_turn: bool = False) -> TurnReport | None:
        """Return the worker's next report. A failure stops the worker, and is kept in `failure`."""
        assert self._client
        try:
            report = self._client.receive()
            if isinstance(report, Traced):
                return None
            # Before the first turn, a GPU's peak can still hold cuDNN's autotuning scratch.
            is_judged = is_turn or report.peak_device_memory is None
            peak = report.peak_device_memory or report.peak_host_memory
            if is_judged and peak > (self.limits.max_memory or math.inf):
                lost = WorkerLost("over_limit")
                raise RunFailed(loss_as_failure(lost, self.limits), lost)
            return report
        except RunFailed as failed:
            self.failure = failed.failure
            self.crowded = failed.may_be_crowding
            self._loss = failed.lost
        self.stop()
        return None

    def kind_of_job(self, irrelevant: Collection[str]) -> object:
        """Return a key that is equal for candidates whose jobs cost the same besides the steps."""
        return self.snapshot, changed(self.in_effect, **dict.fromkeys(irrelevant))

    def timed_job(self) -> TimedJob | None:
        if not (self.costs and self.costs.examples and self.turns):
            return None
        rate = statistics.throughput(self.turns).value
        first_rate = self._first_epoch_rate(rate)
        # Where it was not timed, the epoch that fills a cache is taken to be as slow as without it.
        if first_rate is None and self.baseline and self.baseline.turns:
            first_rate = min(rate, statistics.throughput(self.baseline.turns).value)
        return TimedJob(self.costs, rate, first_rate or rate)

    def _first_epoch_rate(self, later_rate: float) -> float | None:
        """Return None if a cache makes the first epoch differ, and that epoch was not timed."""
        may_skip = self._burst.planning == "brief" or self.is_in_processes
        if may_skip and self.readback.effective.cache and not self.readback.first_epoch_throughput:
            return None
        return median(each.readback.first_epoch_throughput or later_rate for each in self._reports)

    def speedup(self) -> statistics.Measurement | None:
        if not any(self.blocks):
            return None
        return statistics.speedup(self.blocks, self.alpha, self.least_spread)

    def trial(self, snapshot: Snapshot, is_baseline: bool = False) -> Trial:
        """Return what is known so far. Until the candidate is done, that is a cancelled trial."""
        readback = self.readback
        notes = readback.notes + readback.cautions
        fields: dict[str, Any] = {
            "config": self.config,
            "snapshot": snapshot,
            "effective": readback.effective,
            "ignored": readback.ignored,
            "provenance": readback.provenance,
            "staleness": readback.staleness,
            "notes": notes,
        }
        if self.failure:
            return Trial(**fields, **self.failure.fields())
        if self._reports:
            fields |= self._numbers(is_baseline)
            if fields["peak_host_memory"] > memory.total():
                notes.append(TOO_LARGE_ON_ALL_DATA)
        if self.job_problem:
            notes.append(f"The time of the whole job is unknown. {self.job_problem}")
        if self.done:
            return Trial(**fields, status="ok")
        message = "Stopped before it finished. Run it again for a verdict."
        return Trial(**fields, status="cancelled", message=message)

    def _numbers(self, is_baseline: bool) -> dict[str, Any]:
        """Return the fields of a Trial that hold measurements."""
        reports = self._reports
        rate = statistics.throughput(self.turns or [reports[-1].turn])
        device_peaks = self._device_peaks or [reports[-1].peak_device_memory or 0]
        fields: dict[str, Any] = {
            "throughput": rate.value,
            "throughput_interval": rate.interval,
            "first_epoch_throughput": self._first_epoch_rate(rate.value),
            "peak_host_memory": max(report.peak_host_memory for report in reports),
            "peak_device_memory": max(device_peaks) or None,
            "startup": reports[0].readback.startup,
            "startup_is_old": self._began_warm,
            "turns": len(self.turns),
            "processes": len(reports),
        }
        job = self.timed_job()
        if is_baseline and self.turns:
            fields["speedup"] = 1.0
        elif speedup := self.speedup():
            fields.update(
                speedup=speedup.value,
                interval=speedup.interval,
                verdict=verdict_on(speedup.interval),
            )
            baseline_job = self.baseline.timed_job() if self.baseline else None
            if job and baseline_job:
                ratio = job_ratio(job, baseline_job, speedup)
                fields.update(job_speedup=ratio.value, job_interval=ratio.interval)
                job = job.at_rate(baseline_job.rate * speedup.value)
        if job:
            fields["job"] = job.record(rate.interval)
        return fields
