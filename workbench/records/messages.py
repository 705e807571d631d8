"""What the kernel and a worker say to each other. These never reach a results file."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from workbench.config import Config
from workbench.records.comparison import Provenance, Status


class Channel(Protocol):
    """A worker's line to the kernel, as the runner provides it."""

    folder: Path

    def send(self, message: bytes) -> None: ...

    def pause(self, message: bytes) -> None: ...


@dataclass(frozen=True)
class BurstRequest:
    workload: Path
    config: Config


@dataclass(frozen=True)
class Traced:
    """The first step is done. The worker pauses, since all that follows is timed and needs the machine to itself."""


@dataclass(frozen=True)
class Turn:
    """Examples trained and the seconds they took, with their share of what an epoch costs to start."""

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
    provenance: Provenance = "measured"
    startup: float | None = None
    first_epoch_throughput: float | None = None  # only where it differs from later epochs
    unheld_memory: int = 0  # what buffers would hold beyond the prefix that the worker uses
    steady: bool = True  # False if its speed depends on how long it has run, so that it must not be reused

    def label(self, provenance: Provenance, note: str) -> None:
        self.notes.append(note)
        if self.provenance != "emulated":
            self.provenance = provenance


@dataclass(frozen=True)
class Reading:
    """A worker's report. Its first ones are rough, and serve only to show something early."""

    turn: Turn
    readback: Readback
    peak_host_memory: int
    peak_device_memory: int | None
    cpu_seconds: float  # since the last reading
    paused: bool


@dataclass(frozen=True)
class Failure:
    status: Status
    message: str
