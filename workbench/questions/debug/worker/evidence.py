"""What the rules in `rules/steps/` look at while `debug` watches a training."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from workbench.protocol.rules import Evidence
from workbench.questions.debug.worker.inputs import NumberedBatch
from workbench.questions.debug.worker.replay import StepReplay
from workbench.questions.debug.worker.step import StepValues, WatchedStep
from workbench.worker.setup import Setup


@dataclass(frozen=True)
class LatestStep(Evidence):
    """The base of the classes below. Each stands for another moment of the watch."""

    folder = "steps"

    setup: Setup
    step: WatchedStep
    replay: StepReplay
    batch: NumberedBatch


@dataclass(frozen=True)
class AnyStep(LatestStep):
    """After each step. The first hypothesis ends the watch."""

    values: StepValues
    is_broken: bool  # the loss or the weights are no longer finite
    # Trains on some more batches, and returns their `StepValues.ranges`.
    later_ranges: Callable[[], list[Any]]


@dataclass(frozen=True)
class BrokenStep(LatestStep):
    """After a step that was not finite, although its data was sound and the loss had not grown."""

    may_replay: bool


@dataclass(frozen=True)
class FailedStep(LatestStep):
    """After a step that raised. Without a hypothesis, `rules/runtime/` explains the error."""

    error: Exception


@dataclass(frozen=True)
class LastStep(LatestStep):
    """After a watch in which no step had a fault."""

    had_gradient: Any  # for each variable in `Tapped.with_gradient`: whether it ever was not 0
