"""What the kernel and the workers of `debug` say to each other."""

import math
from dataclasses import dataclass
from typing import Any

from workbench.protocol.entry_point import EntryPoint
from workbench.protocol.patch import Patch
from workbench.protocol.remedies import RetestResult
from workbench.protocol.rules import Hypothesis
from workbench.questions.debug.scores import Expectation
from workbench.questions.diagnose.record import Learning, MemoryTrend, Watched


@dataclass(frozen=True)
class WatchResult:
    hypotheses: list[Hypothesis]
    watched: Watched
    batch: Any  # of the faulty step, as NumPy arrays
    step_seconds: float
    patch: Patch | None = None  # of the clipping that was tried


class WatchTraining(EntryPoint[float | WatchResult]):
    """Train until the first fault. Meanwhile the worker sends the share of the budget spent."""

    budget: float
    most_steps: float = math.inf
    clip: float | None = None  # a global_clipnorm to try
    explains: bool = True  # whether to replay the faulty step to find its cause


@dataclass(frozen=True)
class LearningReport:
    hypotheses: list[Hypothesis]
    has_cause: bool  # the first is a fault of the training itself, and not of the validation split
    learning: Learning
    notes: list[str]
    unfinished: list[str]


class ExamineLearning(EntryPoint[LearningReport]):
    """Look for what makes a training that runs learn the wrong thing.

    Without `seconds`, it looks only for the faults that show without any training.
    """

    seconds: float = 0
    step_seconds: float = 0
    gradients: tuple[tuple[str, float], ...] = ()  # their norm by layer
    has_diverged: bool = False


class Retest(EntryPoint[RetestResult]):
    """In a patched script, look for the fault again, and train as the original was trained."""

    seconds: float  # that the first examination had
    topic: str
    kind: str
    name: str
    expectation: Expectation | None


@dataclass(frozen=True)
class LeakReport:
    hypotheses: list[Hypothesis]
    trend: MemoryTrend | None
    notes: list[str]


class FindLeaks(EntryPoint[float | LeakReport]):
    """Look for a leak in real training, and then for the part that leaks. Progress is a share."""

    callbacks: bool
    room: int  # the bytes by which memory may grow during the search
    seconds: float  # to watch for
    longest: float  # the same, while memory grows
