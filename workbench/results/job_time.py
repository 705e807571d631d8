"""`JobTime`: how long a whole `fit` takes, by part."""

from dataclasses import dataclass, field
from typing import ClassVar

from workbench.results.context import Located

PARTS = ("startup", "training", "validation", "callbacks")


@dataclass(frozen=True, kw_only=True)
class CallbackTime(Located):
    name: str
    seconds: float  # in the whole job
    # It spends them after or before batches, and not at the ends of epochs.
    in_batches: bool = False

    _NOT_NEGATIVE: ClassVar = ("seconds",)


@dataclass(frozen=True, kw_only=True)
class JobTime:
    """The time of a whole `fit`, in seconds.

    It is computed from short measurements of each part, and is no measurement of a whole run.
    """

    # None if the job's length is unknown; the figures then are those of one epoch.
    epochs: int | None
    startup: float
    training: float
    validation: float
    callbacks: float
    interval: tuple[float, float]  # of the total
    first_epoch: float  # with the start-up
    later_epoch: float
    by_callback: list[CallbackTime] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # name -> why
    is_upper_bound: bool = False  # EarlyStopping may end it sooner
    is_loop: bool = False

    _POSITIVE: ClassVar = ("epochs", "training", "interval", "first_epoch", "later_epoch")
    _NOT_NEGATIVE: ClassVar = ("startup", "validation", "callbacks")

    @property
    def subject(self) -> str:
        """What was timed, in words that do not promise the whole script."""
        return "this loop" if self.is_loop else "this fit"

    @property
    def parts(self) -> dict[str, float]:
        return {part: getattr(self, part) for part in PARTS}

    @property
    def total(self) -> float:
        return sum(self.parts.values())
