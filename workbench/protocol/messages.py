"""What the kernel and a worker say to each other. These never reach a results file."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from workbench.config import Config, specs
from workbench.config.schemes import Scheme
from workbench.protocol.hosts import Hosts
from workbench.questions.check.record import Basis, Point
from workbench.questions.diagnose.record import Finding, MemoryTrend, Watched
from workbench.questions.profile.record import StageTime
from workbench.results.trial import Provenance, Status, without_effect

# What a burst times: the real step; the input alone; the model on a held batch; the same with fused steps.
Part = Literal["whole", "input", "held", "fused"]
# How much a burst spends on standing for later epochs: the least that ranks it; the usual; or also an exact length.
Planning = Literal["brief", "usual", "thorough"]


class Channel(Protocol):
    """A worker's line to the kernel, as the runner provides it."""

    folder: Path

    def send(self, message: bytes) -> None: ...

    def pause(self, message: bytes) -> bytes: ...


@dataclass(frozen=True)
class Request:
    workload: Path
    config: Config
    options: dict[str, Any] = field(default_factory=dict)  # the entry point's own arguments
    classes: bytes = field(default=b"", init=False)  # the user's own that the Config names, pickled

    def __post_init__(self) -> None:
        if named := {name: cls for name, cls in specs.own_classes.items() if repr(name) in repr(self.config)}:
            import cloudpickle

            object.__setattr__(self, "classes", cloudpickle.dumps(named))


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
    cautions: list[str] = field(default_factory=list)  # about what the model will learn
    retracing: list[Finding] = field(default_factory=list)
    provenance: Provenance = "measured"
    startup: float | None = None
    first_epoch_throughput: float | None = None  # only where it differs from later epochs
    staleness: float | None = None
    unheld_memory: int = 0  # what buffers would hold beyond the prefix that the worker uses
    steady: bool = True  # False if its speed depends on how long it has run, so that it must not be reused

    def without_effect(self) -> list[str]:
        return without_effect(self.ignored)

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
    finding: Finding | None = field(default=None, compare=False)  # where the user's code raised
    lost: bool = field(default=False, compare=False)  # a process ended from outside, so another try can succeed


@dataclass(frozen=True)
class StageCost:
    stage: StageTime
    python: bool
    busy: float  # CPU seconds for each second that it ran; far below 1 if it waits
    calls: float = 1  # elements that it gives for a step
    batched_gain: float | None = None  # for a map that does the same behind the batch stage


@dataclass(frozen=True)
class Course:
    """What each run of a check does."""

    stops: list[int]  # it evaluates after so many examples
    evaluated: int  # on so many
    epochs: int = 0  # if set, the last stop is the end of so many epochs, whose short last batches count for less


@dataclass(frozen=True)
class Evaluation:
    point: Point
    basis: Basis
    examples: int  # that it was evaluated on
    has_loss: bool
    trained_before: bool
    lost_validation: str | None  # why the user's validation data could not be taken


@dataclass(frozen=True)
class Watch:
    findings: list[Finding]
    watched: Watched
    batch: Any
    learning_rate: float | None


@dataclass(frozen=True)
class Leaks:
    findings: list[Finding]
    trend: MemoryTrend | None
    notes: list[str]


@dataclass(frozen=True)
class FitPlan:
    epochs: int
    checkpoint: Path | None
    checkpoint_every: int | None  # steps; None leaves it to the clock
    callbacks: str  # the part of the snapshot that holds them
    stop_file: Path  # once it exists, the training ends at its next step
    hosts: Hosts | None


@dataclass(frozen=True)
class FitProgress:
    activity: str = ""
    done: float = 0.0
    printed: str = ""  # by the user's callbacks, or at an epoch's end
    warning: str = ""
    steps: int | None = None  # of this try, once it trains
    saved: bool = False


@dataclass(frozen=True)
class Fitted:
    fields: dict[str, Any]  # of a Training
    readback: Readback
    state: Any  # the weights and the optimizers
    callbacks: list[dict[str, Any]]  # the attributes that changed, for each
    interrupted: bool


@dataclass(frozen=True)
class Order:
    """One lap of `scale`: so many rounds of a scheme over a link."""

    scheme: Scheme
    rounds: int
    link_mbps: float | None = None
    multicast: bool = True
    straggler: float = 0.0  # seconds by which the last worker is late in each step
    afresh: bool = False  # from the first weights and the first batch
    evaluate: bool = False
    weights: bool = False  # send them back


@dataclass(frozen=True)
class Lap:
    turn: Turn
    rounds: int
    compute: float  # seconds of a round in which the first worker computed gradients
    update: float  # and in which the optimizer ran
    multicast_bytes: float  # for a round, as counted by the senders
    unicast_bytes: float
    wire_bytes: float | None  # as the private network carried them
    staleness: float | None
    logs: dict[str, float] | None = None
    weights: list[Any] | None = None


@dataclass(frozen=True)
class Recipe:
    """What the workers of one `compress` share."""

    folder: Path
    sparsities: dict[str, float]  # by the name of the variant
    tolerance: float
    metric: str | None
    batch_size: int
    fine_tune_steps: int | None


@dataclass(frozen=True)
class Making:
    name: str | None  # None only shows that the worker is alive


@dataclass(frozen=True)
class Made:
    name: str
    fields: dict[str, Any]  # of a Variant
    files: dict[str, Path]  # by ending; the first is the one that is measured


@dataclass(frozen=True)
class Calls:
    latencies: list[float]
    batches: Turn
