"""`Diagnosis` and its findings."""

from dataclasses import dataclass, field
from typing import Any, Literal

from workbench.results.answer import Answer
from workbench.results.finding import Finding
from workbench.results.step_times import Split, StageTime
from workbench.results.trial import Trial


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
