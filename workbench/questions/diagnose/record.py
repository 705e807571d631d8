"""`Diagnosis` and its findings."""

from dataclasses import dataclass, field
from typing import Any, Literal

from workbench.config import Config
from workbench.questions.profile.record import StageTime
from workbench.results.answer import Answer
from workbench.results.context import Located
from workbench.results.trial import Trial

Severity = Literal["info", "warning", "error"]
Kind = Literal[
    "input_bound",
    "compute_bound",
    "overhead_bound",
    "balanced",
    "python_map",
    "python_source",
    "unvectorized_map",
    "cache_after_random",
    "shuffle_memory",
    "recompiling",
    "retracing",
    "nan_input",
    "nan_forward",
    "nan_gradient",
    "diverging",
    "label_range",
    "dtype_mismatch",
    "shape_mismatch",
    "graph_error",
    "memory_leak",
    "predict_in_loop",
]


@dataclass(frozen=True, kw_only=True)
class Finding(Located):
    kind: Kind
    severity: Severity
    name: str  # the stage, layer or input, as the user named it
    message: str
    fix: Config | None = None
    trial: Trial | None = None  # of the fix
    change: str = ""  # code to write, where no knob does it
    step: int | None = None  # the batch, from 0, at which a fault came
    row: int | None = None  # in the user's own data, from 0
    column: int | None = None
    details: str = field(default="", repr=False)  # the full traceback

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True, kw_only=True)
class Split:
    """A step's seconds, by experiment. `input`, `overhead`, `recompiling` and `compute` add up to `step`."""

    step: float
    input: float  # what the step takes longer than on a held batch
    overhead: float | None  # what fusing steps saves on a held batch; None where they cannot be fused
    recompiling: float | None
    compute: float
    input_alone: float | None  # the pipeline's time for a batch, without the model

    def most_gain(self, part: str) -> float:
        """The speed-up if that part took no time. It is as uncertain as the parts are."""
        left = self.step - float(getattr(self, part) or 0)
        if part in {"overhead", "recompiling"}:  # without the pauses between steps, the input also runs beside them
            left -= self.input
        floor = (self.input_alone or 0) if part != "input" else 0.0
        return max(1.0, self.step / max(left, floor, self.step / 1000))


@dataclass(frozen=True, kw_only=True)
class Watched:
    """How far `debug` trained. The series hold steps and their finite values."""

    steps: int
    examples: int
    epochs: int  # whole ones
    loss: list[tuple[int, float]] = field(repr=False)
    gradient_norm: list[tuple[int, float]] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class MemoryTrend:
    samples: list[tuple[int, int]] = field(repr=False)  # steps and bytes
    grows: bool
    per_step: float  # bytes
    interval: tuple[float, float]  # 95%
    smallest: float  # the least bytes for each step that would have shown
    seconds_left: float | None  # until the machine's memory runs out


@dataclass(frozen=True, kw_only=True)
class Diagnosis(Answer):
    """What `diagnose` or `debug` found."""

    kind: Literal["diagnosis", "debug"] = field(default="diagnosis", repr=False)
    findings: list[Finding] = field(default_factory=list)
    split: Split | None = None
    stages: list[StageTime] = field(default_factory=list)  # each run alone
    baseline: Trial | None = None  # of the Config that was examined
    trials: list[Trial] = field(default_factory=list)  # every fix that was tried, against the baseline
    watched: Watched | None = None
    memory: MemoryTrend | None = None

    @property
    def batch(self) -> Any:
        """The batch at which `debug` found its fault, as NumPy arrays. It is the user's data, so it is never saved."""
        return vars(self).get("_batch")
