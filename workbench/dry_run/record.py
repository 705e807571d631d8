"""What a dry run is asked to do, and what it leaves.

The kernel reads these, so they need no TensorFlow.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from workbench.capture.origins import Line

CutKey = tuple[str | int, ...]


@dataclass(frozen=True)
class DryRunPlan:
    # It trains for long enough to be compared, and not only to get past the training.
    is_thorough: bool = True
    steps_per_call: int = 1  # an epoch is cut only after a multiple of this
    # Each number gives another order of the data and other random draws, from the same weights.
    variation: int = 0
    # The cuts of an earlier run, to make again; None cuts by the clock.
    cuts: dict[CutKey, int] | None = None
    inputs: bytes | None = None  # of an earlier run, for the trained model to be called on
    seconds_afterwards: float = 10.0  # for what follows the examined training
    # It starts without the files that the script wrote when the snapshot was taken.
    from_scratch: bool = False


@dataclass(frozen=True)
class Epoch:
    updates: int
    examples: int
    examples_digest: float  # of the examples, in any order
    batches_digest: float  # of how they were grouped into batches
    is_whole: bool
    memory: int  # bytes, at its end
    validated: int = 0  # examples
    is_validated_whole: bool = True
    logs: dict[str, float] = field(default_factory=dict)


@dataclass
class Call:
    """All calls of one kind that one line made on one model.

    Each training has an entry of its own.
    """

    kind: str  # "loop", or the name of Keras's method
    line: Line
    model: int | None  # its place among the compiled models
    count: int = 0
    seconds: float = 0.0
    rows: int = 0
    logs: dict[str, float] = field(default_factory=dict)  # of the last call


@dataclass
class TrainingCall(Call):
    updates: int = 0
    epochs: list[Epoch] = field(default_factory=list)
    # The calls of each hook of the user's callbacks, such as "Mine.on_epoch_end".
    hook_calls: dict[str, int] = field(default_factory=dict)
    # A flat array of the trained model's outputs on the user's inputs, or of a loop's weights.
    outputs: Any = None
    shapes_vary: bool = False
    may_fill_a_cache: bool = False  # so that its memory may rightly grow for a while
    is_finished: bool = False


@dataclass(frozen=True)
class Ending:
    """How a run ended. A guard ends it as `stopped`, and the clock as `late`."""

    kind: Literal["end", "failed", "stopped", "late"] = "end"
    stack: tuple[Line, ...] = ()  # the user's lines that were running, outermost first
    cause: str = ""  # the error's class, or the first word of what a guard stopped
    reason: str = ""  # a clause, with the place


@dataclass
class DryRunRecord:
    calls: list[Call] = field(default_factory=list)  # in the order of their first call
    ending: Ending = field(default_factory=Ending)
    examined: int | None = None  # the place among `trainings` of the one that the snapshot is of
    cuts: dict[CutKey, int] = field(default_factory=dict)
    # The inputs are pickled apart, since opening a tensor would start TensorFlow in the kernel.
    inputs: bytes | None = None
    is_private: bool = False  # it had a private view of the files, so another can run beside it
    sources: dict[str, str] = field(default_factory=dict)  # the user's files and cells that ran

    @property
    def trainings(self) -> list[TrainingCall]:
        return [call for call in self.calls if isinstance(call, TrainingCall)]

    @property
    def has_trained(self) -> bool:
        """Whether the examined training went on for an epoch, or to its end."""
        if self.examined is None:
            return False
        training = self.trainings[self.examined]
        return training.is_finished or bool(training.epochs)
