"""What the kernel and the workers of `fit` say to each other."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from workbench.capture.workload import Workload
from workbench.protocol.entry_point import EntryPoint
from workbench.protocol.hosts import Hosts
from workbench.protocol.messages import Readback
from workbench.sandbox.files import Files

STORED_CALLBACKS = "callbacks"


@dataclass(frozen=True)
class FitPlan:
    epochs: int
    checkpoint: Path | None
    checkpoint_every: int | None  # in steps; None saves by elapsed time
    # STORED_CALLBACKS for those of a script or of functions. Empty if the kernel has lent others.
    callbacks: str
    stop_file: Path  # once it exists, the training ends at its next step
    hosts: Hosts | None


@dataclass(frozen=True)
class FitProgress:
    activity: str = ""
    done: float = 0.0
    printed: str = ""  # by the user's callbacks, or at an epoch's end
    warning: str = ""
    steps: int = 0  # since the last start or restart
    saved: bool = False
    losses: tuple[tuple[str, float, float], ...] = ()  # as in `Progress`


@dataclass(frozen=True)
class FitResult:
    fields: dict[str, Any]  # of a Training
    readback: Readback
    state: Any  # the weights and the optimizers; None if the model is to stay as it was
    changes: list[Any]  # to the user's other variables and objects
    interrupted: bool


class Train(EntryPoint[FitProgress | FitResult]):
    plan: FitPlan

    def protect_files(self, files: Files) -> None:
        files.enter_for_real_training([self.plan.checkpoint] if self.plan.checkpoint else [])


class Kept(NamedTuple):
    workload: Workload
    problems: list[str]  # a sentence for each change that did not fit


class KeepTraining(EntryPoint[Kept]):
    """Put a `FitResult`'s state and changes into the snapshot.

    Building the model in the kernel would take the GPU.
    """

    state: Any
    changes: list[Any]
