"""`LossHistory`: the figures of the watched steps. Its rules need no TensorFlow."""

from dataclasses import dataclass
from typing import NamedTuple

from workbench.protocol.rules import Evidence, Where


class StepFigures(NamedTuple):
    loss: float
    gradient_norm: float
    weight_sum: float  # of absolute values


@dataclass(frozen=True)
class LossHistory(Evidence):
    """Every step so far, once the watch has ended or a step was not finite."""

    folder = "steps"

    steps: list[StepFigures]
    is_finite: bool  # whether the last step still was
    initial_weight_sum: float
    optimizer: str
    learning_rate: float | None
    compiled_at: Where
    step_seconds: float
    budget: float
