"""What the kernel and the workers of `debug` say to each other."""

import math
from dataclasses import dataclass
from typing import Any

from workbench.protocol.entry_point import EntryPoint
from workbench.questions.debug.record import Learning, MemoryTrend, Watched
from workbench.results.finding import Finding


@dataclass(frozen=True)
class WatchResult:
    findings: list[Finding]
    watched: Watched
    batch: Any
    learning_rate: float | None
    step_seconds: float


@dataclass(frozen=True)
class LeakReport:
    findings: list[Finding]
    trend: MemoryTrend | None
    notes: list[str]


@dataclass(frozen=True)
class LearningReport:
    findings: list[Finding]
    learning: Learning
    notes: list[str]


class ExamineLearning(EntryPoint[LearningReport]):
    """Look for what makes a training that runs learn the wrong thing. Without `seconds`, only for what needs none."""

    seconds: float = 0
    step_seconds: float = 0
    gradients: tuple[tuple[str, float], ...] = ()  # their size by layer
    has_diverged: bool = False


class WatchTraining(EntryPoint[float | WatchResult]):
    """Train until the first fault. Meanwhile the worker sends the share of the budget that is spent."""

    budget: float
    most_steps: float = math.inf
    clip: float | None = None  # a global_clipnorm to try
    explains: bool = True  # whether to replay the faulty step to find its cause


class FindLeaks(EntryPoint[float | LeakReport]):
    """Look for a leak in real training, and then for the part that leaks. Progress is sent as a share."""

    callbacks: bool
    room: int  # the bytes by which memory may grow during the search
