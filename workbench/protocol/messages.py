"""The messages that workers of every question send. They never reach a results file."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from workbench.config import Config
from workbench.errors import WorkloadError
from workbench.protocol.job_costs import JobCosts
from workbench.results.finding import Finding
from workbench.results.trial import Provenance, Status, without_effect


@dataclass(frozen=True)
class Traced:
    """The first step is done.

    The worker pauses, since all that follows is timed and needs the machine to itself.
    """


@dataclass(frozen=True)
class StillRunning:
    """The user's code is taking long to reach its training."""

    name: str
    seconds: float
    place: str  # empty while none of their lines runs


@dataclass(frozen=True)
class Turn:
    """Examples trained and the seconds they took, with their share of an epoch's start."""

    examples: float
    seconds: float

    @property
    def rate(self) -> float:
        return self.examples / self.seconds


@dataclass
class Readback:
    """What a worker found out about its own settings."""

    effective: Config = field(default_factory=Config)
    ignored: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)  # about what the model will learn
    retracing: list[Finding] = field(default_factory=list)
    provenance: Provenance = "measured"
    startup: float | None = None
    preparing: float = 0.0  # seconds of work that a knob does once, on all the data
    first_epoch_throughput: float | None = None  # only where it differs from later epochs
    staleness: float | None = None
    # Bytes that buffers would add on all the data; the worker reads only its start.
    extra_buffer_memory: int = 0
    # False if its speed depends on how long it has run, so that it must not be reused.
    steady: bool = True
    # The step is traced or compiled again and again, and that is in its speed.
    recompiles: bool = False

    def without_effect(self) -> list[str]:
        return without_effect(self.ignored)

    def label(self, provenance: Provenance, note: str) -> None:
        self.notes.append(note)
        if self.provenance != "emulated":
            self.provenance = provenance


@dataclass(frozen=True)
class TurnReport:
    """A worker's report of one turn.

    Its first reports are rough, and serve only to show something early.
    """

    turn: Turn
    readback: Readback
    peak_host_memory: int
    peak_device_memory: int | None
    cpu_seconds: float  # since the last reading
    paused: bool
    job: JobCosts | None = None  # in the reply to `TimeJob`


@dataclass(frozen=True)
class Failure:
    status: Status
    message: str
    finding: Finding | None = None  # where the user's code raised
    lost: bool = False  # a process was ended from outside, so another try can succeed
    details: str = ""  # the worker's traceback and the end of its log
    is_internal_error: bool = False
    on_gpu: bool = False  # it was the GPU's memory that ran out

    def fields(self) -> dict[str, Any]:
        """Return the fields to set on the record of whatever failed."""
        return {
            name: getattr(self, name)
            for name in ("status", "message", "details", "is_internal_error")
        }

    def with_message(self, message: str) -> Self:
        return replace(self, message=message)

    def as_error(self) -> WorkloadError:
        return WorkloadError(
            self.message, details=self.details, is_internal_error=self.is_internal_error
        )
