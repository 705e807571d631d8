"""`Profile`: where the profiler saw a step's time go.

Times are seconds per step; None where it saw nothing.
"""

from dataclasses import dataclass, field
from typing import Literal

from workbench.results.answer import Answer
from workbench.results.step_times import LayerTime, StageTime

Lane = Literal["step", "input", "forward", "backward", "optimizer", "other"]


@dataclass(frozen=True, kw_only=True)
class Profile(Answer):
    """What `Workbench.profile` returns: the profiler's time for each layer and input stage.

    Times are seconds for one step, and None where the profiler saw nothing. Times of operations are
    summed over threads, so together they can exceed the step.

    Attributes:
        layers: Each layer's `forward` and `backward` seconds, in the model's order.
        stages: The `seconds` of each stage of the input, from the source on.
        loss: The seconds of the loss and the metrics.
        optimizer: The seconds of the optimizer.
        unassigned: The seconds of operations that belong to none of these. Under XLA that can be
            much of the step.
        model_seconds: The seconds of the layers, the loss, the optimizer and the unassigned
            operations together.
        steps: The number of steps that were traced.
        step_seconds: The seconds that a step takes without the profiler.
        overhead: How much longer the profiler made a step: 0.2 is 20%.
        timeline: Spans of a few steps, as start and length in seconds, under "step", "input",
            "forward", "backward", "optimizer" and "other".
        logdir: The folder that holds the trace for TensorBoard, or None if there is no trace.
        kind: "profile", its name in a results file.
        status, message: "ok", or else how the run ended, with the cause and the remedy.
        notes, warnings: What to know before trusting the numbers.
        details: The worker's traceback and log after a failure. It is never saved.

    Example:
        ```python
        profile = bench.profile(logdir="logs/")
        print({layer.name: layer.seconds for layer in profile.layers})
        ```
    """

    kind: Literal["profile"] = field(default="profile", repr=False)
    layers: list[LayerTime] = field(default_factory=list)
    stages: list[StageTime] = field(default_factory=list)
    loss: float | None = None
    optimizer: float | None = None
    unassigned: float | None = None
    steps: int = 0
    step_seconds: float | None = None
    overhead: float | None = None
    timeline: dict[Lane, list[tuple[float, float]]] = field(default_factory=dict, repr=False)
    logdir: str | None = None

    @property
    def model_seconds(self) -> float:
        """The time of all the step's operations, without the pipeline's."""
        rest = (self.loss, self.optimizer, self.unassigned)
        return sum(layer.seconds for layer in self.layers) + sum(filter(None, rest))
