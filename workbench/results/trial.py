"""`Trial` and `Comparison`: what `compare` and `sweep` return."""

import math
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from workbench.config import Config
from workbench.results.base import Displayable, MayFail
from workbench.results.context import Snapshot

Status = Literal["ok", "failed", "out_of_memory", "timeout", "cancelled"]
Verdict = Literal["faster", "slower", "same", "inconclusive"]
Provenance = Literal["measured", "extrapolated", "emulated"]


def without_effect(ignored: dict[str, str]) -> list[str]:
    return [f"{knob} had no effect: {reason}." for knob, reason in ignored.items()]


@dataclass(frozen=True, kw_only=True)
class Trial(Displayable, MayFail):
    """The measurement of one Config. A number that was not measured is None."""

    config: Config
    snapshot: Snapshot
    status: Status
    message: str = ""  # cause and remedy, unless the status is "ok"
    effective: Config = field(default_factory=Config)  # read back from the worker
    ignored: dict[str, str] = field(default_factory=dict)  # knob -> why it did not take effect
    notes: list[str] = field(default_factory=list)  # what to know before trusting the numbers
    provenance: Provenance = "measured"
    throughput: float | None = None  # examples/s from the second epoch on
    throughput_interval: tuple[float, float] | None = None
    first_epoch_throughput: float | None = None
    speedup: float | None = None
    interval: tuple[float, float] | None = None  # 95%, of the speed-up
    verdict: Verdict | None = None
    peak_host_memory: int | None = None  # bytes
    peak_device_memory: int | None = None
    startup: float | None = None  # seconds to the first finished step
    staleness: float | None = None  # under parameter_server: others' updates while a step was computed
    turns: int = 0
    processes: int = 0

    _POSITIVE: ClassVar = (
        *("throughput", "throughput_interval", "first_epoch_throughput", "speedup", "interval"),
        *("peak_host_memory", "startup"),
    )
    _NOT_NEGATIVE: ClassVar = ("turns", "processes", "peak_device_memory", "staleness")

    @property
    def peak(self) -> int | None:
        """The peak memory of the device that trains."""
        return self.peak_device_memory or self.peak_host_memory


def break_even_step(trial: Trial, baseline: Trial) -> int | None:
    """The step at which a faster trial has made up for its longer start; 1 if it starts as quickly."""
    batch, speedup = trial.effective.batch_size, trial.speedup
    if not (batch and speedup and speedup > 1 and trial.throughput and trial.startup and baseline.startup):
        return None
    saved_per_step = batch * (speedup - 1) / trial.throughput
    return max(1, math.ceil((trial.startup - baseline.startup) / saved_per_step))
