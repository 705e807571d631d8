"""One Config within a comparison: its current worker, and all that its workers have measured."""

import math
from collections.abc import Callable, Collection
from pathlib import Path
from statistics import median
from typing import Any, Literal

from workbench.config import Config, own_classes
from workbench.config.knobs import KNOBS
from workbench.config.replication import IN_PROCESSES
from workbench.measure import statistics, workers
from workbench.measure.client import RunFailed, WorkerClient, loss_as_failure, start_worker
from workbench.measure.whole_job import TimedJob, job_ratio
from workbench.protocol.calls import Burst
from workbench.protocol.entry_point import Request
from workbench.protocol.job_costs import JobCosts, TimeJob
from workbench.protocol.messages import Failure, Readback, Traced, Turn, TurnReport
from workbench.results.context import Snapshot
from workbench.results.trial import Trial, verdict_on
from workbench.runner import memory
from workbench.runner.process import Cancelled, Limits, WorkerLost

_USUAL = Burst()
TOO_LARGE_ON_ALL_DATA = "On all the data, this would not fit in this machine's memory."


class Candidate:
    def __init__(
        self, snapshot: Path, config: Config, limits: Limits, burst: Burst | None = None
    ) -> None:
        """Any `burst` but the usual one is an experiment, whose workers are never reused."""
        self.config, self.limits, self._burst = config, limits, burst or _USUAL
        self.failure: Failure | None = None
        self.crowded = False  # it ran out of memory, maybe only because other workers held some
        self.done = False
        self.turns: list[Turn] = []
        self.blocks: list[list[statistics.Pair]] = []
        self.alpha = statistics.interim_tests(1)[0].alpha
        self.least_spread = statistics.PROCESS_SPREAD
        # Of the job besides its steps; they can be another candidate's.
        self.costs: JobCosts | None = None
        # The one whose turns are paired with its own in `blocks`.
        self.baseline: Candidate | None = None
        self.job_problem = ""
        self.snapshot = snapshot
        self._lost_server = self._began_warm = False
        self._phase: Literal["tracing", "traced", "ready"] = "ready"
        self._client: WorkerClient[Traced | TurnReport, Request | TimeJob] | None = None
        self._reports: list[TurnReport] = []  # the latest from each of its processes
        self._device_peaks: list[int] = []

    @property
    def changes_nothing(self) -> bool:
        """Whether it sets knobs, and every one was ignored."""
        knobs = self.config.to_dict().keys()
        return bool(knobs and self._reports) and knobs <= self.ignored.keys()

    @property
    def readback(self) -> Readback:
        return self._reports[-1].readback if self._reports else Readback()

    @property
    def ignored(self) -> dict[str, str]:
        return self.readback.ignored

    @property
    def rough_rate(self) -> float:
        return self._reports[-1].turn.rate

    @property
    def call_seconds(self) -> float:
        """The time of one call of the training function, which may fuse several steps."""
        effective = self.readback.effective
        examples = (effective.batch_size or 1) * (effective.steps_per_execution or 1)
        return examples / median(turn.rate for turn in self.turns)

    def take_warm(self) -> None:
        """Reuse a paused worker that an earlier run left with the same snapshot and Config, if there is one."""
        if (
            self.needs_worker
            and self._burst == _USUAL
            and (kept := workers.warm.take((self.snapshot, self.config)))
        ):
            worker, latest = kept
            self._client = WorkerClient(worker, self.limits)
            assert latest
            self._began_warm |= not self._reports
            self._reports.append(latest)
            self._phase = "ready"

    @property
    def needs_worker(self) -> bool:
        return not (self.failure or self._client)

    @property
    def has_worker(self) -> bool:
        return self._client is not None

    def launch(self) -> None:
        """Start a new worker, which loads and traces by itself while others do the same."""
        if self.limits.cancel.is_set():
            raise Cancelled
        self._phase = "tracing"
        if not self.turns:  # an earlier worker was ended before it measured anything
            self._reports.clear()
            self._began_warm = False
        plain = self._burst == _USUAL and not any(
            KNOBS[name].of_process for name in self.config.to_dict()
        )
        if plain and (spare := workers.warm.take((self.snapshot, None))):
            self._client = WorkerClient(spare[0], self.limits)
            self._client.resume(Request(self._burst, self.snapshot, self.config))
        else:
            self._client = start_worker(self._burst, self.snapshot, self.config, self.limits)

    def await_trace(self) -> None:
        if self._client and self._phase == "tracing":
            self._phase, self._lost_server = "traced", False
            self._receive()
            # The server that starts workers died, so try once more on a new one.
            if self._lost_server:
                self.failure = None
                self.launch()
                self._phase = "traced"
                self._receive()

    def start(self, on_first_number: Callable[[], None]) -> None:
        """Bring a worker to its first turn, launching one if there is none."""
        if self.needs_worker:
            self.launch()
        self.await_trace()
        if self._client and self._phase == "traced":
            self._phase, earlier = "ready", len(self._reports)
            self._client.resume()
            while report := self._receive():
                self._reports[earlier:] = [report]
                if report.paused:
                    return
                if not self.turns:
                    on_first_number()

    def take_turn(self) -> TurnReport | None:
        if self._client is None:
            return None
        if self.limits.cancel.is_set():
            raise Cancelled
        self._client.resume()
        if report := self._receive(is_turn=True):
            self._reports[-1] = report
            self.turns.append(report.turn)
            self._device_peaks.append(report.peak_device_memory or 0)
        return report

    def time_job(self, request: TimeJob) -> None:
        """Have the worker time one more round of validation and callbacks.

        A failure costs only the job's time.
        """
        if self._client is None or self._phase != "ready":
            return
        if self.limits.cancel.is_set():
            raise Cancelled
        self._client.resume(request)
        try:
            report = self._client.receive()
            assert isinstance(report, TurnReport) and report.job
            self.job_problem = report.job.problem
            self.costs = None if self.job_problem else report.job
            self.readback.steady &= report.readback.steady
        except RunFailed as failed:
            self.costs, self.job_problem = None, failed.failure.message
            self.failure = failed.failure if failed.failure.is_internal_error else None
            self.stop()
        # Which is all that this knob acts on.
        if self.job_problem and self.config.validation_batch_size:
            self.failure = self.failure or Failure("failed", self.job_problem)
            self.stop()

    @property
    def is_in_processes(self) -> bool:
        return self.config.strategy in IN_PROCESSES

    def kind_of_job(self, irrelevant: Collection[str]) -> object:
        """Equal for candidates whose jobs cost the same besides their steps."""
        knobs = self.config.to_dict().items()
        return self.snapshot, Config(
            **{k: v for k, v in knobs if k not in irrelevant and k not in self.ignored}
        )

    def timed_job(self, rate: float | None = None) -> TimedJob | None:
        """At this rate, or else at its own."""
        if not (self.costs and self.costs.examples and self.turns):
            return None
        own = statistics.throughput(self.turns).value
        first = self._first_epoch_rate(own)
        # The epoch that fills a cache is as without it.
        if first is None and self.baseline and self.baseline.turns:
            first = min(own, statistics.throughput(self.baseline.turns).value)
        return TimedJob(self.costs, rate or own, first and first * (rate or own) / own)

    def job_ratio(
        self, other: "Candidate", steps: statistics.Measurement
    ) -> statistics.Measurement | None:
        """How many times as fast its job is, given that its steps are `steps` times as fast."""
        old = other.timed_job()
        new = old and self.timed_job(old.rate * steps.value)
        return job_ratio(new, old, steps) if new and old else None

    def _job_fields(
        self, speedup: statistics.Measurement | None, interval: tuple[float, float] | None
    ) -> dict[str, Any]:
        old = self.baseline.timed_job() if self.baseline and speedup else None
        if not (job := self.timed_job(old.rate * speedup.value if old and speedup else None)):
            return {}
        ratio = self.job_ratio(self.baseline, speedup) if self.baseline and speedup else None
        return {"job": job.record(interval)} | (
            {"job_speedup": ratio.value, "job_interval": ratio.interval} if ratio else {}
        )

    def run_alone(self, turns: int) -> None:
        """Start a worker, take `turns` turns in a row, and stop it."""
        self.start(lambda: None)
        for _ in range(turns):
            self.take_turn()
        self.stop()

    def stop(self, keep_warm: bool = False) -> None:
        worker, self._client = self._client and self._client.worker, None
        reusable = (
            self._phase == "ready"
            and self._reports
            and self.readback.steady
            and self._burst == _USUAL
        )
        # A class that is named without its code, as in a results file, may be defined anew.
        if (
            worker
            and keep_warm
            and reusable
            and worker.is_paused()
            and not own_classes.needed_by(self.config)
        ):
            workers.warm.keep((self.snapshot, self.config), worker, self._reports[-1])
        elif worker:
            worker.close()

    def drop_if_ended(self) -> None:
        """Drop a worker that cannot take another turn: a cancel can end one in the middle of a turn."""
        if self._client and not (self._phase == "ready" and self._client.worker.is_paused()):
            self.stop()

    def forget_failure(self) -> None:
        self.failure, self.crowded = None, False

    def _receive(self, is_turn: bool = False) -> TurnReport | None:
        assert self._client
        try:
            if isinstance(report := self._client.receive(), Traced):
                return None
            # Before the first turn, a GPU's peak can still hold cuDNN's autotuning scratch.
            is_judged = is_turn or report.peak_device_memory is None
            peak = report.peak_device_memory or report.peak_host_memory
            if not is_judged or peak <= (self.limits.max_memory or math.inf):
                return report
            lost = WorkerLost("over_limit")
            ended = RunFailed(loss_as_failure(lost, self.limits), lost)
        except RunFailed as failed:
            ended = failed
        self.failure, self.crowded = ended.failure, ended.may_be_crowding
        self._lost_server = bool(ended.lost and ended.lost.cause == "server")
        self.stop()
        return None

    def speedup(self) -> statistics.Measurement | None:
        return (
            statistics.speedup(self.blocks, self.alpha, self.least_spread)
            if any(self.blocks)
            else None
        )

    def trial(self, snapshot: Snapshot, is_baseline: bool = False) -> Trial:
        """What is known so far. Until the candidate is done, that is a cancelled trial."""
        fields: dict[str, Any] = {"config": self.config, "snapshot": snapshot}
        if self._reports:
            readback = self.readback
            fields |= {
                name: getattr(readback, name)
                for name in ("effective", "ignored", "provenance", "staleness")
            }
            fields["notes"] = [*readback.notes, *readback.cautions]
        if self.failure:
            return Trial(**fields, **self.failure.fields())
        if self._reports:
            fields |= self._numbers()
            if fields["peak_host_memory"] > memory.total():
                fields["notes"].append(TOO_LARGE_ON_ALL_DATA)
        if is_baseline and self.turns:
            fields["speedup"] = 1.0
        elif speedup := self.speedup():
            fields |= {
                "speedup": speedup.value,
                "interval": speedup.interval,
                "verdict": verdict_on(speedup.interval),
            }
        fields |= self._job_fields(
            None if is_baseline else self.speedup(), fields.get("throughput_interval")
        )
        if self.job_problem:
            fields["notes"].append(f"The time of the whole job is unknown. {self.job_problem}")
        if self.done:
            return Trial(**fields, status="ok")
        return Trial(
            **fields,
            status="cancelled",
            message="Stopped before it finished. Run it again for a verdict.",
        )

    def _first_epoch_rate(self, later: float) -> float | None:
        is_skipped = self._burst.planning == "brief" or self.is_in_processes
        if (
            self.readback.effective.cache
            and is_skipped
            and not self.readback.first_epoch_throughput
        ):
            return None
        return median(report.readback.first_epoch_throughput or later for report in self._reports)

    def _numbers(self) -> dict[str, Any]:
        reports = self._reports
        rate = statistics.throughput(self.turns or [reports[-1].turn])
        return {
            "throughput": rate.value,
            "throughput_interval": rate.interval,
            "first_epoch_throughput": self._first_epoch_rate(rate.value),
            "peak_host_memory": max(report.peak_host_memory for report in reports),
            "peak_device_memory": (
                max(self._device_peaks or [reports[-1].peak_device_memory or 0]) or None
            ),
            "startup": reports[0].readback.startup,
            "startup_is_old": self._began_warm,
            "turns": len(self.turns),
            "processes": len(reports),
        }
