"""What every analysis is given, and how it reports progress."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from workbench.config import Config
from workbench.protocol.hosts import Hosts
from workbench.results.context import Machine, Snapshot
from workbench.results.trial import Comparison
from workbench.runner.process import Limits


@dataclass(frozen=True)
class Subject:
    """A snapshot, and what is known of it without running it."""

    folder: Path
    snapshot: Snapshot
    machine: Machine
    written: Config  # the user's own values
    unavailable: dict[str, str]  # knob -> why it cannot apply
    epochs: int | None


@dataclass(frozen=True)
class Question:
    subject: Subject
    limits: Limits
    baseline: Config = field(default_factory=Config)  # what is examined, or compared against
    configs: Sequence[Config] = ()
    effort: float = 1
    against: Subject | None = None  # another version of the code, which then is the baseline
    hosts: Hosts | None = None  # of a real cluster
    notes: Sequence[str] = ()  # how it differs from what was asked


@dataclass(frozen=True)
class Progress:
    activity: str
    done: float  # 0 to 1
    so_far: Callable[[], Comparison] | None = None
    printed: str = ""  # a line that stays


OnProgress = Callable[[Progress], None]
