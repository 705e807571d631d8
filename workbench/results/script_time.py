"""`ScriptTime`: how long a whole script takes, by line."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from workbench.results.context import Located

PartKind = Literal["imports", "python", "fit", "loop", "evaluate", "predict", "save"]


@dataclass(frozen=True, kw_only=True)
class Part(Located):
    """All the time that one line takes in a whole run. Without a `file`, it sums up short lines."""

    kind: PartKind
    seconds: float
    calls: int = 0  # of Keras's method, or a loop's rounds; 0 for a line that is only sampled
    scaled: float = 0.0  # those of the seconds that were computed from a shorter run
    method: str = ""  # of Keras, such as "train_on_batch"
    text: str = ""  # of the line

    _NOT_NEGATIVE: ClassVar = ("seconds", "calls", "scaled")


@dataclass(frozen=True, kw_only=True)
class ScriptTime:
    name: str  # the script's file name, or "this fit" if no script is known
    parts: list[Part]  # in the order in which they first run
    interval: tuple[float, float]  # of the total
    # What the total lacks -> why. The total is then a lower bound.
    left_out: dict[str, str] = field(default_factory=dict)
    may_stop_early: bool = False  # the interval reaches from the earliest stop to none
    is_upper_bound: bool = False  # it was not seen to stop, so the total is that without a stop
    epochs: list[float] = field(default_factory=list)  # counted for each line that can stop early

    _NOT_NEGATIVE: ClassVar = ("interval",)

    @property
    def total(self) -> float:
        return sum(part.seconds for part in self.parts)

    def share(self, seconds: float) -> float:
        return seconds / self.total if self.total else 0.0
