"""`Profile`: where the profiler saw a step's time go. Times are seconds per step; None where it saw nothing."""

from dataclasses import dataclass, field
from typing import Literal

from workbench.results.answer import Answer
from workbench.results.step_times import LayerTime, StageTime

Lane = Literal["step", "input", "forward", "backward", "optimizer", "other"]


@dataclass(frozen=True, kw_only=True)
class Profile(Answer):
    """Times of operations are summed over threads, so together they can exceed the step."""

    kind: Literal["profile"] = field(default="profile", repr=False)
    layers: list[LayerTime] = field(default_factory=list)  # in the model's order
    stages: list[StageTime] = field(default_factory=list)  # from the source on
    loss: float | None = None  # with the metrics
    optimizer: float | None = None
    unassigned: float | None = None
    steps: int = 0
    step_seconds: float | None = None  # without the profiler
    overhead: float | None = None  # 0.2 if the profiler made a step 20% longer
    timeline: dict[Lane, list[tuple[float, float]]] = field(default_factory=dict, repr=False)  # start and length
    logdir: str | None = None

    @property
    def model_seconds(self) -> float:
        """The time of all the step's operations, without the pipeline's."""
        rest = (self.loss, self.optimizer, self.unassigned)
        return sum(layer.seconds for layer in self.layers) + sum(part or 0 for part in rest)
