"""`Trial`: the measurement of one Config."""

import math
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from workbench.config import Config
from workbench.results.base import Displayable, MayFail
from workbench.results.context import Snapshot
from workbench.results.job_time import JobTime

Status = Literal["ok", "failed", "out_of_memory", "timeout", "cancelled"]
Verdict = Literal["faster", "slower", "same", "inconclusive"]
Provenance = Literal["measured", "extrapolated", "emulated"]


def verdict_on(interval: tuple[float, float] | None) -> Verdict:
    if interval is None:
        return "inconclusive"
    low, high = interval
    if low > 1.02:
        return "faster"
    if high < 0.98:
        return "slower"
    return "same" if low >= 0.95 and high <= 1.05 else "inconclusive"


def without_effect(ignored: dict[str, str]) -> list[str]:
    return [f"{knob} had no effect: {reason}." for knob, reason in ignored.items()]


@dataclass(frozen=True, kw_only=True)
class Trial(Displayable, MayFail):
    """The measurement of one Config. A number that was not measured is None.

    Attributes:
        config: The Config that was asked for.
        snapshot: The `name` and `id` of the snapshot that was trained.
        status: "ok", "failed", "out_of_memory", "timeout" or "cancelled".
        message: The cause and the remedy, unless the status is "ok".
        effective: The Config that the worker read back from the model and the data.
        ignored: A dict from each knob that had no effect to the reason.
        notes: What to know before trusting the numbers.
        provenance: "measured", "extrapolated" or "emulated".
        throughput: Examples per second from the second epoch on, without validation or callbacks.
        throughput_interval: The low and high ends of the throughput's interval, in examples per
            second.
        first_epoch_throughput: Examples per second in the first epoch, without start-up. It differs
            only with a cache.
        speedup: The speed as a multiple of the baseline's.
        interval: The low and high ends of the speed-up's 95% interval.
        verdict: "faster" or "slower" if that interval lies beyond ±2%, "same" if it lies within
            ±5%, or else "inconclusive". None without a speed-up.
        peak_host_memory: The worker's peak memory in bytes, summed over a local cluster.
        peak_device_memory: TensorFlow's peak in bytes, summed over the GPUs that trained. None
            without a GPU.
        startup: Seconds from the call of `fit` to the first finished step, which includes tracing
            and compiling.
        startup_is_old: Whether the worker was kept from an earlier run, so that `startup` is that
            run's reading.
        job_speedup: The baseline's time for the whole job over this one's. Without `epochs`, that
            of a later epoch.
        job_interval: The low and high ends of that ratio's interval.
        job: The job's seconds by part, as in an `Estimate`. `job_seconds` is their total.
        staleness: Under "parameter_server", the mean number of updates by other workers within a
            step.
        turns: The number of timed turns.
        processes: The number of worker processes that were measured.
        details: After a failure, the worker's traceback and log. It is not saved.
        is_internal_error: Whether a failure is a bug in tf-workbench, and not in your code. It is
            not saved.

    Example:
        ```python
        trial = bench.compare(wb.Config(batch_size=64)).trials[0]
        print(trial.status, trial.throughput, trial.speedup, trial.interval)
        ```
    """

    config: Config
    snapshot: Snapshot
    status: Status
    message: str = ""
    effective: Config = field(default_factory=Config)
    ignored: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    provenance: Provenance = "measured"
    throughput: float | None = None
    throughput_interval: tuple[float, float] | None = None
    first_epoch_throughput: float | None = None
    speedup: float | None = None
    interval: tuple[float, float] | None = None
    verdict: Verdict | None = None
    peak_host_memory: int | None = None
    peak_device_memory: int | None = None
    startup: float | None = None
    startup_is_old: bool = field(default=False, repr=False)
    staleness: float | None = None
    turns: int = 0
    processes: int = 0
    job: JobTime | None = field(default=None, repr=False)
    job_speedup: float | None = None
    job_interval: tuple[float, float] | None = None

    _POSITIVE: ClassVar = (
        "throughput",
        "throughput_interval",
        "first_epoch_throughput",
        "speedup",
        "interval",
        "peak_host_memory",
        "startup",
        "job_speedup",
        "job_interval",
    )
    _NOT_NEGATIVE: ClassVar = ("turns", "processes", "peak_device_memory", "staleness")

    @property
    def job_seconds(self) -> float | None:
        """How long the whole `fit` would take, with start-up, validation and Keras's callbacks.

        Returns:
            Seconds, or None if the number of epochs or the length of an epoch is unknown.

        Example:
            ```python
            print(bench.results[0].baseline.job_seconds)
            ```
        """
        return self.job.total if self.job and self.job.epochs else None

    @property
    def peak(self) -> int | None:
        """The peak memory of the device that trained.

        Returns:
            `peak_device_memory`, or without a GPU `peak_host_memory`, in bytes. None if it was not
            measured.

        Example:
            ```python
            print(bench.results[0].baseline.peak)
            ```
        """
        return self.peak_device_memory or self.peak_host_memory


def batch_cap(trial: Trial) -> int | None:
    """Return the size that the batches had, if the knob asked for more than the data gives."""
    size = trial.effective.batch_size
    if size and size < (trial.config.batch_size or 0) and "batch_size" not in trial.ignored:
        return size
    return None


def overall_verdict(trial: Trial) -> Verdict | None:
    """Return the verdict on the whole job, or on the steps if the job was not timed."""
    return verdict_on(trial.job_interval) if trial.job_speedup else trial.verdict


def overall_speedup(trial: Trial) -> float:
    return trial.job_speedup or trial.speedup or 0


def break_even_step(trial: Trial, baseline: Trial) -> int | None:
    """Return the step at which a faster trial has made up for its longer start, or at least 1."""
    batch = trial.effective.batch_size
    speedup = trial.speedup or 0
    if speedup <= 1 or not (batch and trial.throughput and trial.startup and baseline.startup):
        return None
    saved_per_step = batch * (speedup - 1) / trial.throughput
    return max(1, math.ceil((trial.startup - baseline.startup) / saved_per_step))
