"""Where a step's time goes: by layer, by stage of the pipeline, and by part. Seconds per step; None if unseen."""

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
    name: str  # the user's function, or else the kind
    kind: str
    seconds: float | None


@dataclass(frozen=True, kw_only=True)
class Split:
    """A step's seconds, by experiment. `input`, `overhead`, `recompiling` and `compute` add up to `step`."""

    step: float
    input: float  # what the step takes longer than on a held batch
    overhead: float | None  # what fusing steps saves on a held batch; None where they cannot be fused
    recompiling: float | None
    compute: float
    input_alone: float | None  # the pipeline's time for a batch, without the model

    _POSITIVE: ClassVar = ("step",)

    def most_gain(self, part: str) -> float:
        """The speed-up if that part took no time. It is as uncertain as the parts are."""
        left = self.step - float(getattr(self, part) or 0)
        if part in {"overhead", "recompiling"}:  # without the pauses between steps, the input also runs beside them
            left -= self.input
        floor = (self.input_alone or 0) if part != "input" else 0.0
        return max(1.0, self.step / max(left, floor, self.step / 1000))
