"""`Training`: what a call of `fit` did, kept for the panel and the report."""

from dataclasses import dataclass, field
from typing import Literal

from workbench.results.answer import Answer
from workbench.results.base import UNSAVED


@dataclass(frozen=True, kw_only=True)
class CheckpointCost:
    count: int
    seconds: float  # for one
    size: int


@dataclass(frozen=True, kw_only=True)
class Training(Answer):
    kind: Literal["training"] = field(default="training", repr=False)
    epochs: list[int] = field(default_factory=list)  # from 0, those before a resumed checkpoint too
    history: dict[str, list[float | None]] = field(default_factory=dict)  # None where a value was not finite
    epoch_seconds: list[float] = field(default_factory=list)  # of the last try, without validation
    steps_per_epoch: int | None = None
    ignored: dict[str, str] = field(default_factory=dict)
    emulated: bool = False
    resumed_at: tuple[int, int] | None = None  # the epoch and the step, from 0
    restarts: int = 0  # after a process was lost
    stopped_early: bool = False  # by a callback
    checkpoints: CheckpointCost | None = None
    staleness: float | None = None
    bytes_per_step: float | None = None  # that all workers sent
    worked_for_chief: bool = field(default=False, repr=False, compare=False, metadata=UNSAVED)  # in a real cluster
