"""`Trial` and `Comparison`: what `compare` and `sweep` return."""

from dataclasses import dataclass, field
from typing import Literal

from workbench.config import Config
from workbench.results.context import Machine, Snapshot
from workbench.results.display import Shown

Status = Literal["ok", "failed", "out_of_memory", "timeout", "cancelled"]
Verdict = Literal["faster", "slower", "same", "inconclusive"]
Provenance = Literal["measured", "extrapolated", "emulated"]


def without_effect(ignored: dict[str, str]) -> list[str]:
    return [f"{knob} had no effect: {reason}." for knob, reason in ignored.items()]


@dataclass(frozen=True, kw_only=True)
class Trial(Shown):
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

    @property
    def peak(self) -> int | None:
        """The peak memory of the device that trains."""
        return self.peak_device_memory or self.peak_host_memory


@dataclass(frozen=True, kw_only=True)
class Comparison(Shown):
    """Trials against the code as written, in the order asked."""

    kind: Literal["comparison"] = field(default="comparison", repr=False)
    baseline: Trial
    trials: list[Trial]
    machine: Machine
    started: str  # ISO 8601
    seconds: float
    warnings: list[str] = field(default_factory=list)

    @property
    def is_of_versions(self) -> bool:
        """Whether the baseline is another version of the code."""
        return any(trial.snapshot.id != self.baseline.snapshot.id for trial in self.trials)

    @property
    def snapshot(self) -> Snapshot:
        return self.baseline.snapshot
