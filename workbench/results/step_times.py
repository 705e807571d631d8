"""Where a step's time goes: by layer, by stage of the pipeline, and by part.

Seconds per step; None if unseen.
"""

from dataclasses import dataclass
from typing import ClassVar

from workbench.results.context import Located


@dataclass(frozen=True, kw_only=True)
class LayerTime(Located):
    name: str
    type: str
    forward: float | None
    backward: float | None

    @property
    def seconds(self) -> float:
        return (self.forward or 0) + (self.backward or 0)


@dataclass(frozen=True, kw_only=True)
class StageTime(Located):
    name: str  # the name of the user's function, or else the stage's kind
    kind: str
    seconds: float | None


@dataclass(frozen=True, kw_only=True)
class Split:
    """The parts of a step, in seconds.

    `input`, `overhead`, `recompiling` and `compute` add up to `step`.
    """

    step: float
    input: float  # how much longer the step takes than on a batch held in memory
    # What fusing steps saves on a held batch; None where they cannot be fused.
    overhead: float | None
    recompiling: float | None
    compute: float
    input_alone: float | None  # the pipeline's time for a batch, without the model
    doubt: str = ""  # why these figures cannot tell what limits a step, if they cannot

    _POSITIVE: ClassVar = ("step",)

    def most_gain(self, part: str) -> float:
        """Return the speed-up if `part` took no time. It is as uncertain as the parts are."""
        remaining = self.step - float(getattr(self, part) or 0)
        # Without the pauses between steps, the input also runs beside them.
        if part in {"overhead", "recompiling"}:
            remaining -= self.input
        if part != "input":
            remaining = max(remaining, self.input_alone or 0)
        return max(1.0, self.step / max(remaining, self.step / 1000))
