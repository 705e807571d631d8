"""What the kernel and the workers of `fit` say to each other."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench.protocol.entry_point import EntryPoint
from workbench.protocol.hosts import Hosts
from workbench.protocol.messages import Readback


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
class FitResult:
    fields: dict[str, Any]  # of a Training
    readback: Readback
    state: Any  # the weights and the optimizers
    callbacks: list[dict[str, Any]]  # the attributes that changed, for each
    interrupted: bool


class Train(EntryPoint[FitProgress | FitResult]):
    plan: FitPlan
